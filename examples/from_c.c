/* cc from_c.c $(pkg-config --cflags --libs regard). Give it a model's folder to generate too. */
#include <regard/c.h>
#include <stdio.h>
#include <stdlib.h>

static void check(regard_status status) {
  if (status == REGARD_OK) return;
  fprintf(stderr, "%s\n", regard_last_error());
  exit(1);
}

static void generate(const char* folder) {
  regard_model* model = NULL;
  check(regard_model_load(folder, NULL, &model));
  const int64_t ids[] = {3, 6};
  const regard_input prompt = {.size = sizeof prompt, .ids = ids, .id_count = 2};
  const regard_generation_options options = {.size = sizeof options, .max_tokens = &(int64_t){8}};
  regard_generation* generation = NULL;
  check(regard_generation_create(model, &prompt, &options, &generation));
  for (int64_t token = 0; check(regard_generation_next(generation, &token)), token >= 0;) {
    printf("%lld ", (long long)token);
  }
  printf("\n");
  regard_generation_destroy(generation);
  regard_model_destroy(model);
}

int main(int argc, char** argv) {
  /* Three tokens of one channel. All scores are 0, so each gets the mean of the values so far. */
  float zeros[3] = {0}, values[3] = {1, 2, 3}, means[3];
  const int64_t shape[] = {3, 1};
  const regard_view q = {sizeof q, zeros, REGARD_FLOAT32, 2, shape, NULL};
  const regard_view v = {sizeof v, values, REGARD_FLOAT32, 2, shape, NULL};
  const regard_view out = {sizeof out, means, REGARD_FLOAT32, 2, shape, NULL};
  const regard_attention_options options = {.size = sizeof options, .causal = 1};
  check(regard_attention(&q, &q, &v, &out, &options));
  printf("%g %g %g\n", means[0], means[1], means[2]);

  if (argc > 1) generate(argv[1]);
  return 0;
}
