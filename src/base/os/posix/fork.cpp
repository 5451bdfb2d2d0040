#include <pthread.h>

#include "base/os/system.h"

namespace regard {

void after_fork(void (*handler)()) {
  pthread_atfork(nullptr, nullptr, handler);
}

}  // namespace regard
