/* Transcribes a recording of any length, which is read from standard input as 16-bit samples of one channel at 16 kHz.
 *
 *     python samples/transcribe/build.py whisper
 *     cc -O2 samples/transcribe/transcribe.c -Iwhisper whisper/libwhisper.a whisper/libmel.a -lm -lpthread -o transcribe
 *     ffmpeg -i talk.mp3 -ar 16000 -ac 1 -f s16le - | ./transcribe
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mel.h"
#include "vocabulary.h"
#include "whisper.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

enum { WINDOW = MEL_INPUT0_COUNT, PAUSE = WINDOW / 300 };

static int16_t recording[WINDOW];
static float samples[WINDOW], features[MEL_OUTPUT0_COUNT];
static float encoded[WHISPER_OUTPUT0_COUNT], logits[WHISPER_DECODE_OUTPUT0_COUNT];

static void require(int status, const char *(*message)(int)) {
  if (status != 0) {
    fprintf(stderr, "%s\n", message(status));
    exit(1);
  }
}

/* The middle of the quietest moment in the window's last sixth, so that no word is cut in two. */
static int pause_near_the_end(void) {
  int best = WINDOW;
  long least = -1;
  for (int start = WINDOW - WINDOW / 6; start + PAUSE <= WINDOW; start += PAUSE) {
    long loudness = 0;
    for (int i = start; i < start + PAUSE; i++) loudness += abs(recording[i]);
    if (least < 0 || loudness <= least) least = loudness, best = start + PAUSE / 2;
  }
  return best;
}

static int64_t likeliest(void) {
  int64_t best = END_OF_TEXT;
  for (int token = 0; token < COUNT(PIECES); token++) {
    if (PIECES[token] && logits[token] > logits[best]) best = token;
  }
  return best;
}

static void transcribe(void *mel, void *whisper, int count) {
  for (int i = 0; i < WINDOW; i++) samples[i] = i < count ? recording[i] / 32768.0f : 0;
  require(mel_invoke(mel, samples, features), mel_message);
  require(whisper_invoke(whisper, features, encoded), whisper_message); /* "encode", which starts a new text */
  for (int position = 0; position < WHISPER_DECODE_TOKENS_LENGTH0_MAX; position++) {
    int64_t token = position < COUNT(PROMPT) ? PROMPT[position] : likeliest();
    if (token == END_OF_TEXT) break;
    if (position >= COUNT(PROMPT)) fputs(PIECES[token], stdout);
    require(whisper_invoke_decode(whisper, &token, logits), whisper_message);
  }
  putchar('\n');
  fflush(stdout);
}

int main(void) {
  void *mel = aligned_alloc(MEL_MEMORY_ALIGNMENT, mel_memory_bytes());
  void *whisper = aligned_alloc(WHISPER_MEMORY_ALIGNMENT, whisper_memory_bytes());
  require(mel_init(mel), mel_message);
  require(whisper_init(whisper), whisper_message);

  int held = 0;
  while ((held += (int)fread(recording + held, sizeof *recording, WINDOW - held, stdin)) > 0) {
    int count = held < WINDOW ? held : pause_near_the_end();
    transcribe(mel, whisper, count);
    held -= count;
    memmove(recording, recording + count, held * sizeof *recording);
  }

  mel_shutdown();
  whisper_shutdown();
  free(mel);
  free(whisper);
  return 0;
}
