# Kill, stop and failure sweeps of the channel. sweep.cmake has the harness.

weightcast_sweep(faults SOURCES cast.c channel.c owner.c HOST 400 SIM 20)
weightcast_sweep(window_faults SOURCES cast.c window.c HOST 150)
weightcast_sweep(slot_faults SOURCES cast.c growing.c single.c finish.c HOST 120 SIM 8)
weightcast_sweep(orphan_faults SOURCES cast.c orphans.c HOST 40 SIM 1000)
