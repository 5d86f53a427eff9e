/* The C example, which forks a helper as it loads and then does THEN. The helper keeps the worker's
   socket, and lives while the file `running` does. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "../../../examples/c/driver.c"

__attribute__((constructor)) static void start(void) {
    if (fork() == 0) {
        close(STDERR_FILENO);
        for (int tick = 0; tick < 600 && access("running", F_OK) == 0; tick++) usleep(100000);
        _exit(0);
    }
    fprintf(stderr, "%d\n", (int)getpid());
    THEN;
}
