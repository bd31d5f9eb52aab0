/* What the core offers, and what it needs from a port and from an array. */
#ifndef BRIDGE_H
#define BRIDGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../config.h"
#include "layout.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The core ---- */

/* Turns the outputs off and forgets the host. Call it first. */
void bridge_reset(void);

/* Checks the watchdog, takes one byte, and answers if that ends a request. Call it in a loop. */
void bridge_poll(void);

bool bridge_outputs_are_on(void);

/* ---- The port ----
 * To receive or send, wait a few hundredths of a second at most and then return false: the core
 * checks the watchdog and tries again. */

bool port_receive(uint8_t *byte);
bool port_send(uint8_t byte);

/* From any start. It may wrap. */
uint32_t port_milliseconds(void);

/* ---- The array ----
 * Places and codes are always within what config.h states, and the outputs are on before any cell
 * is used. A function returns NO_FAULT, or a string literal for the host to show. After a fault
 * the core turns the outputs off and refuses work until a host connects again. */

typedef const char *fault_text;
#define NO_FAULT NULL

/* The first call turns them off, so set up pins there. Off may be asked for at any time, even when
 * they are off already. */
fault_text array_set_outputs(bool on);

fault_text array_write(uint16_t tile, uint16_t row, uint16_t column, int32_t code);

/* Drives the first `rows` rows, leaves the others off, and converts the first `columns` columns.
 * `clipped` starts at 0: set it to the number of conversions that clipped or overflowed. */
fault_text array_multiply(uint16_t tile, const int32_t *inputs, uint16_t rows, int64_t *outputs,
                          uint16_t columns, uint16_t *clipped);

/* Needed only with FEATURE_READ. */
fault_text array_read(uint16_t tile, uint16_t row, uint16_t column, int64_t *code);

/* Needed only with FEATURE_PULSE. The count is positive for up, and never 0. */
fault_text array_pulse(uint16_t tile, uint16_t row, uint16_t column, int16_t count);

#ifdef __cplusplus
}
#endif

#endif
