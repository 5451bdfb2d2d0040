// Teaches a small decoder to count in threes, and saves it in the folder that you name.
#include <regard/regard.h>

#include <cstdio>
#include <vector>

int main(int count, char** arguments) try {
  const std::filesystem::path folder = count > 1 ? arguments[1] : "counting-model";
  constexpr std::int64_t rows = 2;
  constexpr std::int64_t length = 10;
  regard::Trainer trainer({.vocabulary = 20, .width = 32, .layers = 1, .max_length = 16});

  std::vector<std::int64_t> batch(rows * length);
  std::int64_t next = 0;
  while (trainer.steps() < 30) {
    for (std::int64_t& token : batch) token = 3 * next++ % 20;
    ++next;
    const double loss = trainer.step({batch.data(), {rows, length}}, 0.02);
    if (trainer.steps() % 10 == 0) std::printf("loss %.3f\n", loss);
  }
  std::filesystem::create_directories(folder);
  trainer.save_model(folder);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
