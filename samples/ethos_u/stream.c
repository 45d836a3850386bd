/* Runs a command stream with Arm's Ethos-U core driver. The firmware has called ethosu_init and routed its interrupt. */
#include "stream.h"

#include <ethosu_driver.h>
#include <string.h>

int run_stream(const struct stream *stream, const void *const *inputs, void *const *outputs) {
  uint8_t *scratch = (uint8_t *)stream->scratch.start;
  const struct port *port = stream->ports;
  for (int i = 0; i < stream->inputs; i++, port++) memcpy(scratch + port->offset, inputs[i], port->bytes);

  uint64_t addresses[] = {(uintptr_t)stream->weights.start, (uintptr_t)scratch, (uintptr_t)stream->fast_scratch.start};
  size_t sizes[] = {stream->weights.bytes, stream->scratch.bytes, stream->fast_scratch.bytes};
  struct ethosu_driver *driver = ethosu_reserve_driver();
  int status = ethosu_invoke(driver, stream->commands.start, (int)stream->commands.bytes, addresses, sizes, 3);
  ethosu_release_driver(driver);

  for (int i = 0; !status && i < stream->outputs; i++, port++) memcpy(outputs[i], scratch + port->offset, port->bytes);
  return status;
}
