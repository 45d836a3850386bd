// Runs AVX-VNNI and AMX on a CPU that has only AVX2, from the signal that they raise there. QEMU cannot run them.
#define _GNU_SOURCE
#include <assert.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

typedef union { uint8_t u8[32]; int8_t i8[32]; int16_t i16[16]; uint32_t u32[8]; } Vector;
typedef union { uint8_t u8[64]; int8_t i8[64]; uint32_t u32[16]; } Row;
// `other` and `third` are register numbers. A memory operand is at `address + index`.
typedef struct { int opcode, prefix, first, other, third, is_memory; uint8_t *address, *next; int64_t index; } Instruction;

enum { LOW_HALVES = 160, SAVED_PARTS = 512, HIGH_HALVES = 576 };
enum { TILE_SETUP = 0x49, TILE_MOVE = 0x4B, VPDPBUSD = 0x50, VPDPWSSD = 0x52, TILE_PRODUCT = 0x5E };
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
static const int GENERAL[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
static __thread struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } shape;
static __thread Row tiles[8][16];
static struct sigaction previous;
long products;

static Instruction decode(uint8_t *code, const greg_t *general) {
  assert(code[0] == 0xC4 && (code[1] & 31) == 2);
  int high = ~code[1], mode = code[4] >> 6, base = code[4] & 7, has_index = base == 4;
  Instruction x = {code[3], code[2] & 3, (code[4] >> 3 & 7) | (high >> 4 & 8), base | (high >> 2 & 8),
                   ~code[2] >> 3 & 15, mode != 3, .next = code + 5};
  if (!x.is_memory) return x;
  if (has_index) {
    int index = (*x.next >> 3 & 7) | (high >> 3 & 8);
    x.index = index == 4 ? 0 : general[GENERAL[index]] << (*x.next >> 6);
    base = *x.next++ & 7;
  }
  int has_base = mode || base != 5;
  int64_t offset = 0;
  if (mode == 1) offset = (int8_t)*x.next++;
  if (mode == 2 || !has_base) offset = *(int32_t *)x.next, x.next += 4;
  x.address = (uint8_t *)(offset + (has_base ? general[GENERAL[base | (high >> 2 & 8)]] : has_index ? 0 : (int64_t)x.next));
  return x;
}

static Vector read_register(const uint8_t *saved, int number) {
  Vector x;
  memcpy(x.u8, saved + LOW_HALVES + 16 * number, 16);
  memcpy(x.u8 + 16, saved + HIGH_HALVES + 16 * number, 16);
  return x;
}

static void multiply_vectors(Instruction x, uint8_t *saved) {
  Vector total = read_register(saved, x.first), a = read_register(saved, x.third), b = read_register(saved, x.other);
  if (x.is_memory) memcpy(&b, x.address + x.index, 32);
  for (int i = 0; i < 32 && x.opcode == VPDPBUSD; i++) total.u32[i / 4] += a.u8[i] * b.i8[i];
  for (int i = 0; i < 16 && x.opcode == VPDPWSSD; i++) total.u32[i / 2] += a.i16[i] * b.i16[i];
  memcpy(saved + LOW_HALVES + 16 * x.first, total.u8, 16);
  memcpy(saved + HIGH_HALVES + 16 * x.first, total.u8 + 16, 16);
  saved[SAVED_PARTS] |= 6;
  products++;
}

static void set_up_tiles(Instruction x) {
  if (x.prefix == PREFIX_F2) memset(tiles[x.first], 0, sizeof tiles[0]);
  else if (x.is_memory) memcpy(&shape, x.address + x.index, sizeof shape);
  else memset(&shape, 0, sizeof shape);
}

static void move_tile(Instruction x) {
  assert(shape.palette == 1);
  for (int row = 0; row < shape.rows[x.first]; row++) {
    void *memory = x.address + row * x.index, *tile = &tiles[x.first][row];
    memcpy(x.prefix == PREFIX_F3 ? memory : tile, x.prefix == PREFIX_F3 ? tile : memory, shape.bytes[x.first]);
  }
}

static void multiply_tiles(Instruction x) {
  int c = x.first, a = x.other, b = x.third;
  assert(x.prefix == PREFIX_66 || x.prefix == PREFIX_F2);
  assert(shape.rows[c] == shape.rows[a] && shape.bytes[c] == shape.bytes[b] && shape.bytes[a] == 4 * shape.rows[b]);
  for (int row = 0; row < shape.rows[c]; row++)
    for (int column = 0; column < shape.bytes[c] / 4; column++)
      for (int k = 0; k < shape.bytes[a]; k++) {
        int input = x.prefix == PREFIX_66 ? tiles[a][row].u8[k] : tiles[a][row].i8[k];
        tiles[c][row].u32[column] += input * tiles[b][k / 4].i8[4 * column + k % 4];
      }
  products++;
}

static void emulate(int signal, siginfo_t *info, void *context) {
  mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
  Instruction x = decode(info->si_addr, machine->gregs);
  switch (x.opcode) {
    case VPDPBUSD:
    case VPDPWSSD: multiply_vectors(x, (uint8_t *)machine->fpregs); break;
    case TILE_SETUP: set_up_tiles(x); break;
    case TILE_MOVE: move_tile(x); break;
    case TILE_PRODUCT: multiply_tiles(x); break;
    default: assert(!"an unknown instruction");
  }
  machine->gregs[REG_RIP] = (greg_t)x.next;
}

void start(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, &previous); }
void stop(void) { sigaction(SIGILL, &previous, NULL); }
