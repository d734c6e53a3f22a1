// One head's record of one page: its keys, its values, a checksum for each token, and with `Q8` the keys' and then
// the values' scales. Threads side by side read words side by side: keys by token, and values by element.

// The words of a key or a value.
const HEAD_WORDS = SIZE / select(2u, 4u, Q8);
const VALUES = PAGE * HEAD_WORDS;
const CHECKSUMS = 2 * VALUES;
const SCALES = CHECKSUMS + PAGE;

fn key_word(token: u32, index: u32) -> u32 {
    return (index / 4 * PAGE + token) * 4 + index % 4;
}

fn value_word(token: u32, index: u32) -> u32 {
    return VALUES + token * HEAD_WORDS + index;
}

// `side` is 0 for keys, and 1 for values.
fn scale_word(token: u32, side: u32) -> u32 {
    return SCALES + side * PAGE + token;
}
