# The pool: its promises, its uploads, and a fault at each of its steps.

weightcast_test(pool SOURCES sets.c promises.c lost_tickets.c ON host)
weightcast_test(pool_queue SOURCES sets.c queue.c ends.c ON host)
weightcast_test(pool_kills SOURCES sets.c kills.c ON host)
weightcast_test(pool_upload SOURCES sets.c upload.c ON host sim gpu)
weightcast_test(pool_late SOURCES sets.c late.c ON sim)
weightcast_sweep(pool_faults SOURCES sets.c faults.c HOST 150 SIM 10)
weightcast_sweep(pool_queue_faults SOURCES sets.c queue_faults.c HOST 150)
