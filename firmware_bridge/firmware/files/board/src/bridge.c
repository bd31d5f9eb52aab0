/* The protocol's rules for a board: the session, the order of changes, faults and the watchdog. */
#include "core.h"

static struct {
    bool has_session, timer_runs, outputs_are_on;
    uint16_t last_change;
    uint32_t session, timer_start_ms;
    fault_text fault; /* the first since HELLO */
} board;

static uint8_t reply[MAX_FRAME_BYTES];

static void note(fault_text fault)
{
    if (!board.fault)
        board.fault = fault;
}

/* If it fails, the outputs still count as on. */
static bool turn_off(void)
{
    if (board.outputs_are_on && !WEIGHTS_SURVIVE_OUTPUTS_OFF)
        board.has_session = board.timer_runs = false;
    fault_text fault = array_set_outputs(false);
    note(fault);
    board.outputs_are_on = fault != NO_FAULT;
    return !board.outputs_are_on;
}

static void check_watchdog(void)
{
    if (board.timer_runs && (uint32_t)(port_milliseconds() - board.timer_start_ms) > WATCHDOG_MS) {
        board.timer_runs = false;
        turn_off();
    }
}

static bool is_known(const uint8_t *request)
{
    return board.has_session && GET32(request, HEADER_SESSION) == board.session;
}

static bool uses_array(uint8_t operation)
{
    return operation == OPERATION_WRITE || operation == OPERATION_MULTIPLY ||
           (operation == OPERATION_READ && FEATURES & FEATURE_READ) ||
           (operation == OPERATION_PULSE && FEATURES & FEATURE_PULSE);
}

static uint8_t greet(const uint8_t *request, payloads *exchange)
{
    if (board.timer_runs && !is_known(request))
        return STATUS_BUSY;
    board.fault = NO_FAULT;
    turn_off();
    board.has_session = true;
    board.session = GET32(request, HEADER_SESSION);
    board.last_change = GET(request, HEADER_LAST_CHANGE);
    exchange->reply_bytes = greeting_store(exchange->reply);
    return board.fault ? STATUS_DEVICE_FAULT : STATUS_OK;
}

static uint8_t use_array(uint8_t operation, const uint8_t *request, payloads *exchange)
{
    bool is_change = operation == OPERATION_WRITE || operation == OPERATION_PULSE;
    if (is_change && GET(request, HEADER_LAST_CHANGE) != board.last_change)
        return STATUS_OUT_OF_ORDER;
    if (!operation_prepare(operation, exchange))
        return STATUS_BAD_REQUEST;
    if (!board.outputs_are_on) {
        board.outputs_are_on = true;
        note(array_set_outputs(true));
    }
    if (!board.fault)
        note(operation_carry_out(operation, exchange));
    if (board.fault) {
        turn_off();
        return STATUS_DEVICE_FAULT;
    }
    if (is_change)
        board.last_change = GET(request, HEADER_SEQUENCE);
    return STATUS_OK;
}

static void store_state(payloads *exchange)
{
    PUT(exchange->reply, STATE_OUTPUTS_WERE_ON, board.outputs_are_on);
    exchange->reply_bytes = STATE_BYTES;
}

static uint8_t deal_with(uint8_t operation, const uint8_t *request, payloads *exchange)
{
    if (operation == OPERATION_HELLO)
        return greet(request, exchange);
    if (operation == OPERATION_OUTPUTS_OFF) {
        store_state(exchange);
        return turn_off() ? STATUS_OK : STATUS_DEVICE_FAULT;
    }
    if (!is_known(request))
        return STATUS_NO_SESSION;
    if (board.fault)
        return STATUS_DEVICE_FAULT;
    if (operation == OPERATION_PING) {
        store_state(exchange);
        return STATUS_OK;
    }
    return uses_array(operation) ? use_array(operation, request, exchange)
                                 : STATUS_UNKNOWN_OPERATION;
}

static uint16_t store_text(uint8_t *payload, const char *text)
{
    uint16_t size = 0;
    for (; size < MAX_PAYLOAD_BYTES && text[size]; size++)
        payload[size] = (uint8_t)text[size];
    return size;
}

/* A killed host stops reading, so the watchdog must run while a reply is stuck. */
static void send_watchfully(uint8_t byte)
{
    while (!port_send(byte))
        check_watchdog();
}

static void restart_timer_for(const uint8_t *request)
{
    if (is_known(request)) {
        board.timer_runs = GET(request, HEADER_OPERATION) != OPERATION_OUTPUTS_OFF;
        board.timer_start_ms = port_milliseconds();
    }
}

static void answer(const uint8_t *request)
{
    uint8_t operation = (uint8_t)GET(request, HEADER_OPERATION);
    if (operation & PROTOCOL_REPLY)
        return;
    payloads exchange = {request + HEADER_BYTES, GET(request, HEADER_LENGTH), reply + HEADER_BYTES,
                         0};
    uint8_t status = deal_with(operation, request, &exchange);
    if (status == STATUS_DEVICE_FAULT)
        exchange.reply_bytes = store_text(exchange.reply, board.fault);
    PUT(reply, HEADER_SESSION, GET32(request, HEADER_SESSION));
    PUT(reply, HEADER_SEQUENCE, GET(request, HEADER_SEQUENCE));
    PUT(reply, HEADER_LAST_CHANGE, board.last_change);
    PUT(reply, HEADER_OPERATION, operation | PROTOCOL_REPLY);
    PUT(reply, HEADER_STATUS, status);
    PUT(reply, HEADER_LENGTH, exchange.reply_bytes);
    restart_timer_for(request);
    frame_send(reply, send_watchfully);
    if (board.timer_runs)
        restart_timer_for(request); /* time spent on a long reply is not the host's silence */
}

void bridge_reset(void)
{
    board.has_session = board.timer_runs = false;
    board.last_change = 0;
    turn_off();
}

void bridge_poll(void)
{
    uint8_t byte;
    bool received = port_receive(&byte);
    check_watchdog();
    const uint8_t *request = received ? frame_take(byte) : NULL;
    if (request)
        answer(request);
}

bool bridge_outputs_are_on(void)
{
    return board.outputs_are_on;
}
