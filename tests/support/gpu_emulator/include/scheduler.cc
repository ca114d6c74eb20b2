// Runs a kernel's threads one after another, as coroutines if they wait for each other.
#include <ucontext.h>

#include "threads.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(64) char emulated_shared[1 << 16];
bool emulated_trapped;

namespace {

enum State { READY, AT_BARRIER, DONE };
struct Thread {
  ucontext_t context;
  State state;
  char stack[1 << 15];
} threads[1024], *running;
ucontext_t scheduler;
void (*kernel)(void**);
void** arguments;

dim3 position(unsigned n, dim3 size) { return {n % size.x, n / size.x % size.y, n / size.x / size.y}; }

void start() {
  kernel(arguments);
  running->state = DONE;
}

void run_together(unsigned count) {
  for (Thread* thread = threads; thread < threads + count; thread++) {
    getcontext(&thread->context);
    thread->context.uc_stack = {thread->stack, 0, sizeof thread->stack};
    thread->context.uc_link = &scheduler;
    makecontext(&thread->context, start, 0);
    thread->state = READY;
  }
  for (bool alive = true; alive;) {
    bool ran = alive = false;
    for (unsigned n = 0; n < count; n++) {
      running = threads + n;
      if (running->state == READY) {
        threadIdx = position(n, blockDim);
        swapcontext(&scheduler, &running->context);
        ran = true;
      }
      alive |= running->state != DONE;
    }
    for (unsigned n = 0; n < count && !ran; n++)
      if (threads[n].state == AT_BARRIER) threads[n].state = READY;
  }
}

}  // namespace

void emulated_wait(bool for_all) {
  running->state = for_all ? AT_BARRIER : READY;
  swapcontext(&running->context, &scheduler);
}

extern "C" void emulated_launch(void (*entry)(void**), void** values, unsigned gx, unsigned gy,
                                unsigned gz, unsigned bx, unsigned by, unsigned bz, bool waits) {
  kernel = entry, arguments = values, gridDim = {gx, gy, gz}, blockDim = {bx, by, bz};
  for (unsigned block = 0; block < gx * gy * gz; block++) {
    blockIdx = position(block, gridDim);
    if (waits) run_together(bx * by * bz);
    for (unsigned n = 0; n < bx * by * bz && !waits; n++) {
      threadIdx = position(n, blockDim);
      kernel(arguments);
    }
  }
}
