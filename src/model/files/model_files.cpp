#include "model/files/model_files.h"

#include <exception>

#include "base/files/crc32.h"
#include "base/threads/parallel.h"

namespace regard::model {

std::uint32_t read_on_all_threads(Executor& executor, std::span<const int64_t> order,
                                  const std::function<std::uint32_t(int64_t task)>& read) {
  std::vector<std::uint32_t> checksums(order.size());
  std::vector<std::exception_ptr> errors(order.size());
  run_tasks(executor, std::max(executor.worker_count(), 1), std::ssize(order),
            [&](int64_t turn, int /*worker*/) {
              const int64_t task = order[turn];
              try {
                checksums[task] = read(task);
              } catch (...) {
                errors[task] = std::current_exception();
              }
            });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
  return crc32(std::as_bytes(std::span(checksums)), 0);
}

}  // namespace regard::model
