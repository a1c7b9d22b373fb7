/* A library that takes a second to initialise, and makes the file "loading" when it begins. */
#include <stdio.h>
#include <unistd.h>

int ready;

__attribute__((constructor)) void start(void) {
    fclose(fopen("loading", "w"));
    usleep(1000000);
    ready = 1;
}
