/* One part of a model, as Vela compiled it. embed_streams.py writes one of these for each. */
#ifndef STREAM_H
#define STREAM_H

#include <stddef.h>
#include <stdint.h>

struct region {
  const void *start;
  size_t bytes;
};

/* Where Vela put an input or an output, in the scratch region. */
struct port {
  size_t offset, bytes;
};

struct stream {
  struct region commands, weights, scratch, fast_scratch;
  int inputs, outputs;
  const struct port *ports; /* the inputs', then the outputs' */
};

/* Returns 0, or the driver's error. */
int run_stream(const struct stream *stream, const void *const *inputs, void *const *outputs);

#endif
