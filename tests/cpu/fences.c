/* With `-Wl,--wrap=malloc,--wrap=aligned_alloc,--wrap=free`, each block is poisoned and ends at a
 * page that cannot be touched. Nothing is freed. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void *__wrap_malloc(size_t bytes) {
  size_t page = getpagesize(), usable = (bytes + page - 1) / page * page;
  char *start = mmap(0, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start + usable, page, PROT_NONE)) return 0;
  return memset(start + usable - bytes, 0xFF, bytes);
}

void *__wrap_aligned_alloc(size_t alignment, size_t bytes) { return __wrap_malloc(bytes); }

void __wrap_free(void *block) {}
