/* Each thread's working memory. The system provides it on first use, and frees it when the thread ends. */
#include "vectors.h"

panel *get_scratch(void) {
    static _Thread_local char memory[(SCRATCH_PANELS + 1) * sizeof(panel)];
    return (panel *)(memory + -(uintptr_t)memory % sizeof(panel));
}
