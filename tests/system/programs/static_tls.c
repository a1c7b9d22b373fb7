/* A library that needs more static thread-local storage than glibc keeps in reserve. */
__thread char room[1 << 20] __attribute__((tls_model("initial-exec")));

char *use(void) { return room; }
