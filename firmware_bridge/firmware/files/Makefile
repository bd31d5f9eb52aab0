ARM_CC ?= arm-none-eabi-gcc
CFLAGS ?= -O2
ARM_CFLAGS ?= -O2
WARNINGS ?= -Wall -Wextra -Wpedantic -Wconversion -Werror

SOURCES = $(wildcard board/*.c board/src/*.c)
HEADERS = $(wildcard board/*.h board/src/*.h)
COMMON = -std=c99 $(WARNINGS) -Iboard

.PHONY: native cortex-m clean
native: build/native
cortex-m: build/cortex-m.elf

build/native: ports/native.c $(SOURCES) $(HEADERS)
	mkdir -p build
	$(CC) $(COMMON) $(CFLAGS) $< $(SOURCES) -o $@

build/cortex-m.elf: ports/stm32f405.c ports/stm32f405.ld $(SOURCES) $(HEADERS)
	mkdir -p build
	$(ARM_CC) $(COMMON) $(ARM_CFLAGS) -DSTM32F405 -mcpu=cortex-m4 -mthumb -ffreestanding \
		-nostdlib -T ports/stm32f405.ld $< $(SOURCES) -lgcc -o $@

clean:
	rm -rf build
