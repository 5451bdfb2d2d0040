// Runs three requests together: engine_example FOLDER
#include <regard/regard.h>

#include <iostream>

int main(int count, char** arguments) try {
  if (count != 2) throw std::invalid_argument("usage: engine_example FOLDER");
  regard::Engine engine(regard::Model::load(arguments[1]), {.cache_bytes = 256 << 20});
  const std::int64_t prompt[] = {3, 6};
  for (std::uint64_t seed = 0; seed < 3; ++seed)
    engine.submit(prompt, {.max_tokens = 2, .temperature = 0.2, .seed = seed});
  while (engine.busy()) {
    for (const regard::EngineEvent& event : engine.step()) {
      if (event.error) std::rethrow_exception(event.error);
      if (event.token) std::cout << event.request << ": " << *event.token << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
