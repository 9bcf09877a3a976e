/* Continues a prompt of token ids, and prints the new ones.
 *
 *   mlirpipe compile hf:HuggingFaceTB/SmolLM2-135M-Instruct --generator --library smol
 *   cc -O2 -I smol examples/c/generate.c smol/model.o -lpthread -lm -o generate
 *   ./generate smol/model.weights 504 3575 282 4649 314
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static int print_token(int64_t token, void *file) { return fprintf(file, "%" PRId64 "\n", token) < 0; }

int main(int argc, char **argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s model.weights TOKEN...\n", argv[0]);
    return 2;
  }
  int64_t count = argc - 2, prompt[count];
  for (int n = 0; n < count; n++) prompt[n] = atoll(argv[n + 2]);

  model_instance *model;
  model_settings settings;
  const char *message;
  model_default_settings(&settings);
  settings.max_new_tokens = 32;
  settings.repetition_penalty = 1.25;
  int status = model_open(argv[1], &model, &message);
  if (!status) status = model_generate(model, prompt, count, &settings, print_token, stdout, &message);
  if (status) fprintf(stderr, "%s\n", message);
  model_close(model);
  return status;
}
