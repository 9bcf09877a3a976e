/* Does AMX's instructions on a CPU that has none, where each raises SIGILL.
   The encodings, faults and rounding are those of Intel's Software Developer's Manual. */
#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { TILES = 8, ROWS = 16, ROW_BYTES = 64 };
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
enum { CONFIGURE = 0x49, MOVE = 0x4B, DOT_OF_BF16 = 0x5C, DOT_OF_BYTES = 0x5E };

typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} Config;

typedef struct {
  int opcode, prefix, reg, rm, vvvv, has_memory, length;
  uint8_t *address;
  int64_t scaled_index;
} Instruction;

static __thread Config config;
static __thread uint8_t tiles[TILES][ROWS][ROW_BYTES];
static struct sigaction before;

static int64_t general_register(const greg_t *saved, int number) {
  static const int low[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI};
  return saved[number < 8 ? low[number] : REG_R8 + number - 8];
}

static int decode(const greg_t *saved, Instruction *found) {
  const uint8_t *code = (const uint8_t *)saved[REG_RIP];
  if (code[0] != 0xC4 || (code[1] & 0x1F) != 2) return 0;
  int mode = code[4] >> 6, base = code[4] & 7, length = 5;
  *found = (Instruction){code[3], code[2] & 3, code[4] >> 3 & 7, base, 15 - (code[2] >> 3 & 15), mode < 3};
  if (found->has_memory) {
    if (base == 4) {
      int sib = code[length++], index = (sib >> 3 & 7) + (code[1] & 0x40 ? 0 : 8);
      if (index != 4) found->scaled_index = general_register(saved, index) * (1 << (sib >> 6));
      base = sib & 7;
    }
    if (mode == 0 && base == 5) return 0; /* No base register, which LLVM never emits for these. */
    int32_t displacement = mode == 1 ? (int8_t)code[length] : 0;
    if (mode == 2) memcpy(&displacement, code + length, 4);
    length += mode == 2 ? 4 : mode;
    found->address = (uint8_t *)general_register(saved, base + (code[1] & 0x20 ? 0 : 8)) + displacement;
  }
  found->length = length;
  return 1;
}

static int configure(const Instruction *each) {
  static const Config released;
  config = each->has_memory ? *(Config *)(each->address + each->scaled_index) : released;
  memset(tiles, 0, sizeof tiles);
  int is_valid = config.palette <= 1 && !config.start_row && !memcmp(config.reserved, released.reserved, 14);
  for (int n = 0; n < 16; n++) {
    is_valid &= !config.rows[n] == !config.row_bytes[n] && (n < TILES || !config.rows[n]);
    is_valid &= config.rows[n] <= ROWS && config.row_bytes[n] <= ROW_BYTES;
  }
  return is_valid;
}

static float flushed(float value) { return fpclassify(value) == FP_SUBNORMAL ? copysignf(0, value) : value; }

static float from_bf16(const uint8_t *bytes) {
  union { uint8_t bytes[4]; float value; } wide = {{0, 0, bytes[0], bytes[1]}};
  return flushed(wide.value);
}

static int multiply(const Instruction *each) {
  int c = each->reg, a = each->rm, b = each->vvvv;
  if (b >= TILES || a == b || a == c || b == c || config.rows[a] != config.rows[c]) return 0;
  if (config.row_bytes[a] != 4 * config.rows[b] || config.row_bytes[b] != config.row_bytes[c]) return 0;
  int is_a_signed = each->prefix >= PREFIX_F3, is_b_signed = each->prefix % 2;
  for (int m = 0; m < config.rows[c]; m++)
    for (int n = 0; n < config.row_bytes[c]; n += 4) {
      float halves[2] = {0, 0}, *real = (float *)&tiles[c][m][n];
      uint32_t *whole = (uint32_t *)&tiles[c][m][n];
      for (int k = 0; k < config.rows[b]; k++) {
        const uint8_t *x = &tiles[a][m][4 * k], *y = &tiles[b][k][n];
        if (each->opcode == DOT_OF_BF16)
          for (int i = 0; i < 2; i++)
            halves[i] = flushed(halves[i] + from_bf16(x + 2 * i) * from_bf16(y + 2 * i));
        else
          for (int i = 0; i < 4; i++)
            *whole += (is_a_signed ? (int8_t)x[i] : x[i]) * (is_b_signed ? (int8_t)y[i] : y[i]);
      }
      if (each->opcode == DOT_OF_BF16) *real = flushed(flushed(*real) + flushed(halves[0] + halves[1]));
    }
  return 1;
}

static int execute(const Instruction *each) {
  if (each->opcode == CONFIGURE && each->prefix == NO_PREFIX) return configure(each);
  int rows = config.rows[each->reg], row_bytes = config.row_bytes[each->reg];
  if (!config.palette || !rows || row_bytes % 4) return 0;
  if (each->opcode == CONFIGURE && each->prefix == PREFIX_F2) {
    memset(tiles[each->reg], 0, sizeof *tiles);
    return 1;
  }
  if (each->opcode == MOVE && each->prefix != NO_PREFIX) {
    for (int row = 0; row < rows; row++) {
      uint8_t *memory = each->address + row * each->scaled_index, *held = tiles[each->reg][row];
      if (each->prefix == PREFIX_F3) memcpy(memory, held, row_bytes);
      else memcpy(held, memory, row_bytes);
    }
    return 1;
  }
  return (each->opcode == DOT_OF_BYTES || (each->opcode == DOT_OF_BF16 && each->prefix == PREFIX_F3)) && multiply(each);
}

void stop(void) { sigaction(SIGILL, &before, 0); }

static void on_trap(int signal, siginfo_t *info, void *context) {
  greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
  Instruction each;
  if (decode(saved, &each) && execute(&each)) saved[REG_RIP] += each.length;
  else stop(); /* It traps again, and ends the process as it would on hardware. */
}

void start(void) {
  struct sigaction trapping = {.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &trapping, &before);
}
