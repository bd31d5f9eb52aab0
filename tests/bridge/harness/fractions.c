/* Reads pairs of whole numbers, and writes the eight bytes that a greeting gives each fraction. */
#include <inttypes.h>
#include <stdio.h>

#include "src/greeting.c"

int main(void)
{
    for (uint64_t top, bottom; scanf("%" SCNu64 " %" SCNu64, &top, &bottom) == 2;) {
        uint8_t bytes[8];
        store(bytes, sizeof bytes, double_bits(top, bottom));
        fwrite(bytes, 1, sizeof bytes, stdout);
    }
    return 0;
}
