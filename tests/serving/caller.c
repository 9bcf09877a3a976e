/* Calls an exported library from several threads, each with the calls that are in one file.
 *
 *   caller model.weights CALLS RESULTS THREADS CALLERS
 *
 * A tensor in a file is its model_tensor and then its elements. A result is a status, and then
 * the outputs and the inputs as they are afterwards, or a message.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static model_instance *model;
static char **words;

static size_t bytes_of(const model_tensor *tensor) {
  size_t bytes = (tensor->dtype >> 8) / 8;
  for (int dim = 0; dim < tensor->rank; dim++) bytes *= tensor->shape[dim];
  return bytes;
}

static void write_all(const model_tensor *tensors, int count, FILE *file) {
  for (int n = 0; n < count; n++) {
    fwrite(tensors + n, sizeof *tensors, 1, file);
    fwrite(tensors[n].data, 1, bytes_of(tensors + n), file);
  }
}

static void *make_calls(void *number) {
  char path[4096];
  snprintf(path, sizeof path, "%s.%ld", words[3], (long)number);
  FILE *calls = fopen(words[2], "rb"), *results = fopen(path, "wb");
  for (int resets; (resets = fgetc(calls)) != EOF;) {
    model_tensor inputs[MODEL_INPUTS], outputs[MODEL_OUTPUTS];
    for (model_tensor *input = inputs; input < inputs + MODEL_INPUTS; input++) {
      if (!fread(input, sizeof *input, 1, calls)) abort();
      input->data = malloc(bytes_of(input));
      if (fread(input->data, 1, bytes_of(input), calls) != bytes_of(input)) abort();
    }
    if (resets) model_reset(model);
    const char *message;
    int status = model_run(model, inputs, outputs, &message);
    fputc(status, results);
    if (status) {
      fprintf(results, "%s\n", message);
    } else {
      write_all(outputs, MODEL_OUTPUTS, results);
      write_all(inputs, MODEL_INPUTS, results);
    }
    model_free_outputs(outputs);
    for (int n = 0; n < MODEL_INPUTS; n++) free(inputs[n].data);
  }
  fclose(calls);
  fclose(results);
  return NULL;
}

int main(int count, char **given) {
  const char *message;
  words = given;
  int status = count == 6 ? model_open(words[1], &model, &message) : -1;
  if (status) return fprintf(stderr, "%s\n", status > 0 ? message : "usage"), status;
  model_set_threads(model, atoi(words[4]));
  long callers = atol(words[5]);
  pthread_t threads[callers];
  for (long n = 0; n < callers; n++) pthread_create(threads + n, NULL, make_calls, (void *)n);
  for (long n = 0; n < callers; n++) pthread_join(threads[n], NULL);
  model_close(model);
  return 0;
}
