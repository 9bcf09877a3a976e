/* Embeds token ids with an exported text encoder, and prints the start of the first embedding.
 *
 *   mlirpipe compile hf:sentence-transformers/all-MiniLM-L6-v2 --dynamic --library minilm
 *   cc -O2 -I minilm examples/c/embed.c minilm/model.o -lpthread -lm -o embed
 *   ./embed minilm/model.weights 101 7592 2088 102
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

int main(int argc, char **argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s model.weights ID...\n", argv[0]);
    return 2;
  }
  int count = argc - 2;
  int64_t ids[count];
  for (int n = 0; n < count; n++) ids[n] = atoll(argv[2 + n]);

  model_instance *model;
  model_tensor inputs[MODEL_INPUTS] = {{ids, MODEL_INT64, 2, {1, count}}};
  model_tensor outputs[MODEL_OUTPUTS];
  const char *message;
  if (model_open(argv[1], &model, &message) || model_run(model, inputs, outputs, &message)) {
    fprintf(stderr, "%s\n", message);
    return 1;
  }
  const float *hidden = outputs[0].data;
  for (int n = 0; n < 4; n++) printf("%.9g\n", hidden[n]);

  model_free_outputs(outputs);
  model_close(model);
  return 0;
}
