// Runs AVX-VNNI on a CPU that has only AVX2, from the signal that it raises there. QEMU cannot run it.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef union { uint8_t u8[32]; int8_t i8[32]; int16_t i16[16]; uint32_t u32[8]; } Vector;
enum { LOW_HALVES = 160, SAVED_PARTS = 512, HIGH_HALVES = 576, VPDPBUSD = 0x50, VPDPWSSD = 0x52 };
static const int GENERAL[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
static struct sigaction previous;
long emulated;

static Vector read_register(const uint8_t *saved, int number) {
  Vector x;
  memcpy(x.u8, saved + LOW_HALVES + 16 * number, 16);
  memcpy(x.u8 + 16, saved + HIGH_HALVES + 16 * number, 16);
  return x;
}

static void emulate(int signal, siginfo_t *info, void *context) {
  greg_t *general = ((ucontext_t *)context)->uc_mcontext.gregs;
  uint8_t *saved = (uint8_t *)((ucontext_t *)context)->uc_mcontext.fpregs, *code = info->si_addr, *next = code + 5;
  if (code[0] != 0xC4 || (code[1] & 31) != 2 || !(code[2] & 4) || (code[3] != VPDPBUSD && code[3] != VPDPWSSD)) abort();
  int high = ~code[1], mode = code[4] >> 6, base = code[4] & 7, result = (code[4] >> 3 & 7) | (high >> 4 & 8);
  Vector total = read_register(saved, result), a = read_register(saved, ~code[2] >> 3 & 15), b;
  if (mode == 3) {
    b = read_register(saved, base | (high >> 2 & 8));
  } else {
    int64_t address = 0;
    int has_index = base == 4;
    if (has_index) {
      int index = (*next >> 3 & 7) | (high >> 3 & 8);
      address = index == 4 ? 0 : general[GENERAL[index]] << (*next >> 6);
      base = *next++ & 7;
    }
    int has_base = mode || base != 5;
    if (mode == 1) address += (int8_t)*next++;
    if (mode == 2 || !has_base) address += *(int32_t *)next, next += 4;
    address += has_base ? general[GENERAL[base | (high >> 2 & 8)]] : has_index ? 0 : (int64_t)next;
    memcpy(&b, (void *)address, 32);
  }
  for (int i = 0; i < 32 && code[3] == VPDPBUSD; i++) total.u32[i / 4] += a.u8[i] * b.i8[i];
  for (int i = 0; i < 16 && code[3] == VPDPWSSD; i++) total.u32[i / 2] += a.i16[i] * b.i16[i];
  memcpy(saved + LOW_HALVES + 16 * result, total.u8, 16);
  memcpy(saved + HIGH_HALVES + 16 * result, total.u8 + 16, 16);
  saved[SAVED_PARTS] |= 6;
  general[REG_RIP] = (greg_t)next;
  emulated++;
}

void start(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, &previous); }
void stop(void) { sigaction(SIGILL, &previous, NULL); }
