/* Runs the kernels' jobs in a process of their own, so that they can be tested under an emulator or a sanitizer.
 *
 * A request on standard input is a function's name, its items, its job and the job's arrays. Each array gets memory of
 * exactly its size. The answer is the arrays after the call.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "vectors.h"

/* The scratch memory is on the heap, where the sanitizer sees an overrun, and starts as NaN, which spoils a result. */
panel *get_scratch(void) {
    static panel *memory;
    const size_t size = SCRATCH_PANELS * sizeof(panel);
    if (!memory) memory = memset(malloc(size), 255, size);
    return memory;
}

static void *receive(int64_t size) {
    void *bytes = malloc(size);
    if (fread(bytes, 1, size, stdin) != (size_t)size) _Exit(0);
    return bytes;
}

static int64_t receive_number(void) {
    int64_t *received = receive(sizeof(int64_t));
    const int64_t number = *received;
    free(received);
    return number;
}

int main(void) {
    for (;;) {
        char *name = receive(receive_number());
        const int64_t items = receive_number();
        char *job = receive(receive_number());
        const int64_t count = receive_number();
        void *arrays[16];
        int64_t sizes[16];
        for (int64_t i = 0; i < count; i++) {
            sizes[i] = receive_number();
            arrays[i] = receive(sizes[i]);
            for (int64_t pointers = receive_number(); pointers; pointers--) {
                const int64_t holder = receive_number(); /* an earlier array, or -1 for the job */
                *(void **)((holder < 0 ? job : (char *)arrays[holder]) + receive_number()) = arrays[i];
            }
        }
        void (*function)(int64_t, int64_t, void *) = dlsym(dlopen(NULL, RTLD_NOW), name);
        if (items > 1) function(items / 2, items, job); /* as two threads might, with the later one first */
        function(0, items > 1 ? items / 2 : items, job);
        for (int64_t i = 0; i < count; i++) {
            fwrite(arrays[i], 1, sizes[i], stdout);
            free(arrays[i]);
        }
        fflush(stdout);
        free(job);
        free(name);
    }
}
