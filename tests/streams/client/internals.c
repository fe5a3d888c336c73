/* `internals hashes` prints digests of its input. `internals fuzz SEED ROUNDS` feeds the parsers.
 */
#include "ranktide.c"

static uint64_t state;

static uint64_t below(uint64_t limit) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % limit;
}

static void print_hex(const uint8_t *digest) {
    for (int i = 0; i < SHA256_BYTES; i++) printf("%02x", digest[i]);
    printf(" ");
}

/* A line for each prefix of the input. The first bytes are also the key and the seeds. */
static void hashes(void) {
    static uint8_t input[4096];
    size_t total = fread(input, 1, sizeof input, stdin);
    for (size_t size = 0; size <= total; size++) {
        uint8_t digest[SHA256_BYTES], *exact = memcpy(malloc(size + !size), input, size);
        uint64_t seed = size % 5 ? load64(input + size % 64) : 0;
        Sha256 hash;
        sha256_begin(&hash);
        sha256_update(&hash, exact, size);
        sha256_end(&hash, digest);
        print_hex(digest);
        hmac_sha256(input, exact, size, digest);
        print_hex(digest);
        printf("%" PRIu64 " %" PRIu64, xxh3(exact, size, seed),
               xxh3_by(stripes_plain, exact, size, seed));
#ifdef __x86_64__
        printf(" %" PRIu64, xxh3_by(stripes_sse2, exact, size, seed));
        if (__builtin_cpu_supports("avx2"))
            printf(" %" PRIu64, xxh3_by(stripes_avx2, exact, size, seed));
#endif
        printf("\n");
        free(exact);
    }
}

static void append_counted(Buffer *buffer, const char *text) {
    buffer_append_number(buffer, strlen(text), 8);
    buffer_append(buffer, text, strlen(text));
}

static void append_frame(Buffer *buffer, int kind, uint64_t a, uint64_t b, const void *payload,
                         size_t size) {
    Header header = header_of(kind, size, a, b);
    buffer_append(buffer, &header, sizeof header);
    buffer_append(buffer, payload, size);
}

/* It leaves the bytes in a block of exactly their size, so that a read past them is caught. */
static Cursor damaged(Buffer *buffer) {
    static const uint64_t edges[] = {0, 1, 15, 255, 1 << 28, (1 << 28) + 1, UINT32_MAX, UINT64_MAX};
    for (uint64_t blows = below(4); blows-- && buffer->size > 8;) {
        size_t at = below(buffer->size - 8);
        switch (below(5)) {
        case 0:
            buffer->data[at] = (uint8_t)below(256);
            break;
        case 1:
            memcpy(buffer->data + at / 4 * 4, edges + below(8), below(2) ? 4 : 8);
            break;
        case 2:
            memset(buffer->data + at, below(2) ? ' ' : '9', below(buffer->size - at));
            break;
        case 3:
            buffer->size = at + 1;
            break;
        default:
            for (uint64_t n = below(200); n--;) buffer_append_number(buffer, below(256), 1);
        }
    }
    buffer->data = realloc(buffer->data, buffer->capacity = buffer->size);
    return (Cursor){buffer->data, buffer->size, false};
}

static Buffer good_terms(uint64_t ranks) {
    uint64_t numbers[] = {1, 0, 0, 0, 3, 1, 0, 0, 0, 0, ranks};
    Buffer terms = {0};
    buffer_append(&terms, numbers, sizeof numbers);
    while (ranks--) append_counted(&terms, "127.0.0.1 4000 ranktide-0123456789abcdef");
    return terms;
}

static bool fuzz_ticket(void) {
    Link task = {0};
    Buffer ticket = {0};
    buffer_append(&ticket, task.secret, SECRET_BYTES);
    append_counted(&ticket, below(2) ? "127.0.0.1 65535 " : "::1 1 name");
    bool accepted = ticket_parse(&task, damaged(&ticket));
    if (accepted && (strlen(task.address.host) >= sizeof task.address.host ||
                     strlen(task.address.local) >= sizeof task.address.local))
        abort();
    buffer_free(&ticket);
    return accepted;
}

static bool fuzz_terms(void) {
    Session session = {0};
    Terms terms = {0};
    Buffer bytes = good_terms(1 + below(3));
    bool accepted = terms_parse(&terms, &session, damaged(&bytes));
    terms_free(&terms);
    buffer_free(&bytes);
    return accepted;
}

/* A reader's whole side of a conversation, over a socket pair, against the real sending code. */
static bool fuzz_frames(void) {
    static const uint64_t runs[] = {2, 4, 7, 8}, digests[16] = {0};
    static const uint8_t samples[16 * 4] = {0};
    Session session = {.task_fd = -1};
    Terms terms = {0};
    Buffer bytes = good_terms(1), said = {0};
    int ends[2];
    if (!terms_parse(&terms, &session, (Cursor){bytes.data, bytes.size, false}) ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends))
        abort();
    Route *route = terms.routes;
    route->peers->link.fd = ends[0];
    route->peers->asked = 100;
    bool pulled = below(2);
    append_frame(&said, KIND_WELCOME, 4, 99, runs, 16);
    append_frame(&said, KIND_LEDGER, 8, 99, runs, 32);
    append_frame(&said, pulled ? KIND_PULL : KIND_GRANT, pulled ? 0 : 100, 0, NULL, 0);
    if (!below(8)) append_frame(&said, KIND_REFUSE, 0, 0, "no %s%n", 7);
    Cursor frames = damaged(&said);
    if (write(ends[1], frames.at, frames.left) < 0 || shutdown(ends[1], SHUT_WR)) abort();

    struct iovec part = span(samples, pulled ? 4 : sizeof samples);
    Records records = {&part, 1, 4, pulled ? 1 : 16, digests};
    bool sent = route_open(route, &bytes) && (pulled ? route_send_blocks(route, &records, false)
                                                     : route_send(route, &records, true));
    /* Whatever came, there is either progress or an error with a code. */
    if (sent ? route->index != records.count || session.failure.code : !session.failure.code)
        abort();
    close(ends[1]);
    terms_free(&terms);
    buffer_free(&bytes);
    buffer_free(&said);
    return sent;
}

int main(int argc, char **argv) {
    if (argc == 2) {
        hashes();
        return 0;
    }
    int accepted[3] = {0};
    state = strtoull(argv[2], NULL, 10);
    for (int round = atoi(argv[3]); round--;)
        accepted[0] += fuzz_ticket(), accepted[1] += fuzz_terms(), accepted[2] += fuzz_frames();
    printf("%d %d %d\n", accepted[0], accepted[1], accepted[2]);
    return 0;
}
