/* Spots ten keywords in a stream of sound, with the int8 keyword model of MLPerf Tiny.
 *
 * The library `frontend` turns 30 ms of samples into one row of MFCCs, and `words` scores the last second's rows.
 * The sound is 16-bit mono at 16 kHz, with no header, on standard input. On a board, `hear` reads the microphone.
 */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "frontend.h"
#include "words.h"

enum { RATE = 16000, HOP = 320, WINDOW = FRONTEND_INPUT0_COUNT };
enum { COLUMNS = FRONTEND_OUTPUT0_COUNT, ROWS = WORDS_INPUT0_COUNT / COLUMNS, HOPS_BETWEEN_SCORES = 5 };
enum { KEYWORDS = 10, QUIET = 300 }; /* the other two scores are for silence and for other words */
static const char *const keywords[KEYWORDS] = {"down", "go", "left", "no", "off", "on", "right", "stop", "up", "yes"};
static const float threshold = 0.9f;

static _Alignas(FRONTEND_MEMORY_ALIGNMENT) unsigned char frontend_memory[FRONTEND_MEMORY_BYTES];
static _Alignas(WORDS_MEMORY_ALIGNMENT) unsigned char words_memory[WORDS_MEMORY_BYTES];
static int16_t samples[WINDOW];
static struct row {
  float mfcc[COLUMNS];
  int peak;
} rows[ROWS];

/* Moves the window on by one hop. Returns 0 once the sound has ended. */
static int hear(void) {
  memmove(samples, samples + HOP, (WINDOW - HOP) * sizeof *samples);
  return fread(samples + WINDOW - HOP, sizeof *samples, HOP, stdin) == HOP;
}

static int add_row(void) {
  struct row *last = &rows[ROWS - 1];
  memmove(rows, rows + 1, sizeof rows - sizeof *rows);
  last->peak = 0;
  for (int i = 0; i < WINDOW; i++) last->peak = samples[i] > last->peak ? samples[i] : last->peak;
  return frontend_invoke(frontend_memory, samples, last->mfcc);
}

/* The model knows words that lie whole within its second. So this is 0 unless the peak is near the middle. */
static int centred_peak(void) {
  int loudest = 0;
  for (int i = 1; i < ROWS; i++) loudest = rows[i].peak > rows[loudest].peak ? i : loudest;
  return loudest > ROWS / 3 && loudest <= ROWS / 2 ? rows[loudest].peak : 0;
}

/* The model was trained on clips that are scaled to a peak of 1, which shifts only the first coefficient. */
static int score(int peak, int8_t *scores) {
  int8_t input[ROWS][COLUMNS];
  float shift = sqrtf(80) * logf(32768.0f / peak);
  for (int i = 0; i < ROWS; i++) {
    for (int j = 0; j < COLUMNS; j++) {
      float steps = (rows[i].mfcc[j] + (j ? 0 : shift)) / (float)WORDS_INPUT0_SCALE + WORDS_INPUT0_ZERO_POINT;
      input[i][j] = (int8_t)roundf(fminf(fmaxf(steps, -128), 127));
    }
  }
  return words_invoke(words_memory, &input[0][0], scores);
}

static int failed(const char *message) {
  fprintf(stderr, "%s\n", message);
  return 1;
}

int main(void) {
  int status;
  if ((status = frontend_init(frontend_memory))) return failed(frontend_message(status));
  if ((status = words_init(words_memory))) return failed(words_message(status));

  for (long hop = 1, next = ROWS; hear(); hop++) {
    if ((status = add_row())) return failed(frontend_message(status));
    if (hop < next || centred_peak() < QUIET) continue;
    int8_t scores[WORDS_OUTPUT0_COUNT];
    if ((status = score(centred_peak(), scores))) return failed(words_message(status));
    next = hop + HOPS_BETWEEN_SCORES;
    for (int word = 0; word < KEYWORDS; word++) {
      if ((float)WORDS_OUTPUT0_SCALE * (scores[word] - WORDS_OUTPUT0_ZERO_POINT) < threshold) continue;
      printf("%s at %ld ms\n", keywords[word], (hop - ROWS / 2) * (1000 * HOP / RATE));
      next = hop + ROWS / 2;
    }
  }
  return 0;
}
