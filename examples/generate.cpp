// Continues token ids with a model: generate_example FOLDER ID...
#include <regard/regard.h>

#include <iostream>
#include <string>
#include <vector>

int main(int count, char** arguments) try {
  if (count < 3) throw std::invalid_argument("usage: generate_example FOLDER ID...");
  const regard::Model model = regard::Model::load(arguments[1]);
  std::vector<std::int64_t> prompt;
  for (int index = 2; index < count; ++index) prompt.push_back(std::stoll(arguments[index]));

  regard::Generation generation(model, prompt, {.max_tokens = 6});
  while (const auto token = generation.next()) std::cout << *token << ' ' << std::flush;
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
