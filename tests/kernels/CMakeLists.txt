weightcast_test(kernels SOURCES casts.c layouts.c reference.c scene.c ON host sim gpu)
