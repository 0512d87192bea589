/* Users' text stays text, in a terminal and in JSON. */
#include <math.h>

#include "base/json_writer.h"
#include "cli/support/text.h"
#include "files.h"

static char printed[512];

static FILE *capture(void) {
    FILE *out = fmemopen(printed, sizeof printed, "w");
    CHECK(out);
    return out;
}

static void check_text(const char *got, const char *want) {
    if (strcmp(got, want) != 0)
        FAIL("got %s, not %s", got, want);
}

static void check_printed(FILE *out, const char *want) {
    CHECK_EQ(fclose(out), 0);
    check_text(printed, want);
}

TEST(text_is_escaped_for_terminals_and_for_json) {
    /* NOLINTBEGIN(misc-misleading-bidirectional): a change of direction is one of the cases */
    static const char *const cases[][3] = {
        {"a \"b\" \\ %s", "a \"b\" \\ %s\n", "\"a \\\"b\\\" \\\\ %s\""},
        {"é層🙂", "é層🙂\n", "\"é層🙂\""},
        {"\x1b[2J\x7f\n", "\\x1b[2J\\x7f\\x0a\n", "\"\\u001b[2J\\u007f\\u000a\""},
        {"\xc2\x9b\xe2\x80\xae", "\\u009b\\u202e\n", "\"\\u009b\\u202e\""},
        {"\x9b\xff", "\\x9b\\xff\n", "\"\\ufffd\\ufffd\""},
        {"\xc0\xaf", "\\xc0\\xaf\n", "\"\\ufffd\\ufffd\""},                 /* overlong */
        {"\xed\xa0\x80", "\\xed\\xa0\\x80\n", "\"\\ufffd\\ufffd\\ufffd\""}, /* a surrogate */
        {"\xf4\x90\x80\x80", "\\xf4\\x90\\x80\\x80\n", "\"\\ufffd\\ufffd\\ufffd\\ufffd\""},
        {"\xe5\"", "\\xe5\"\n", "\"\\ufffd\\\"\""}, /* cut short */
    };
    /* NOLINTEND(misc-misleading-bidirectional) */
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        FILE *out = capture();
        cli_print(out, "%s\n", cases[i][0]);
        check_printed(out, cases[i][1]);
        wc_json_writer json = {.out = capture()};
        wc_json_put_text(&json, NULL, cases[i][0]);
        check_printed(json.out, cases[i][2]);
    }
}

TEST(json_nests_and_ends_its_line) {
    wc_json_writer json = {.out = capture()};
    wc_json_open(&json, NULL, '{');
    wc_json_open(&json, "a", '[');
    wc_json_put_int(&json, NULL, INT64_MIN);
    wc_json_put_uint(&json, NULL, UINT64_MAX);
    wc_json_put_real(&json, NULL, 0.5);
    wc_json_put_real(&json, NULL, NAN);
    wc_json_close(&json, ']');
    wc_json_put_bool(&json, "b", true);
    wc_json_put_text(&json, "c", NULL);
    wc_json_close(&json, '}');
    wc_json_open(&json, NULL, '[');
    wc_json_close(&json, ']');
    check_printed(json.out, "{\"a\":[-9223372036854775808,18446744073709551615,0.5,null],"
                            "\"b\":true,\"c\":null}\n[]\n");
}

TEST(quantities_have_three_digits) {
    check_text(cli_bytes(0).text, "0 B");
    check_text(cli_bytes(999).text, "999 B");
    check_text(cli_bytes(999999).text, "1.00 MB");
    check_text(cli_bytes(352824413).text, "353 MB");
    check_text(cli_duration(12345).text, "12.3 us");
    check_text(cli_duration(7.2e12).text, "7200 s");
}
