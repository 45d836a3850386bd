/* Names the digit in 8x8 pixels, which are read as 64 numbers from standard input.
 *
 *     tosakit compile samples/digits.tflite --emit c --name digits -o digits
 *     cc samples/c/classify.c -Idigits digits/libdigits.a -lm -lpthread -o classify
 */
#include <stdio.h>
#include <stdlib.h>

#include "digits.h"

int main(void) {
  DIGITS_INPUT0_TYPE pixels[DIGITS_INPUT0_COUNT];
  DIGITS_OUTPUT0_TYPE scores[DIGITS_OUTPUT0_COUNT];
  for (int i = 0; i < DIGITS_INPUT0_COUNT; i++) {
    if (scanf("%f", &pixels[i]) != 1) {
      fprintf(stderr, "give %d numbers between 0 and 1\n", DIGITS_INPUT0_COUNT);
      return 2;
    }
  }

  void *memory = aligned_alloc(DIGITS_MEMORY_ALIGNMENT, digits_memory_bytes());
  int status = digits_init(memory);
  if (status == DIGITS_OK) status = digits_invoke(memory, pixels, scores);
  digits_shutdown();
  free(memory);
  if (status != DIGITS_OK) {
    fprintf(stderr, "%s\n", digits_message(status));
    return 1;
  }

  int best = 0;
  for (int digit = 1; digit < DIGITS_OUTPUT0_COUNT; digit++) {
    if (scores[digit] > scores[best]) best = digit;
  }
  printf("%d\n", best);
  return 0;
}
