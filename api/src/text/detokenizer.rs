//! Turns tokens' bytes into text as they arrive, in whole characters and up to the first stop string.

#[derive(Clone)]
pub struct Detokenizer {
    stops: Vec<String>,
    /// A space that comes first belongs to the tokenizer, not to the answer.
    skip_space: bool,
    /// Bytes that have not made a character yet.
    bytes: Vec<u8>,
    /// Text that may be the start of a stop string.
    held: String,
}

impl Detokenizer {
    pub fn new(mut stops: Vec<String>, skip_space: bool) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, skip_space, bytes: Vec::new(), held: String::new() }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let skipped = self.skip_space && bytes.starts_with(b" ");
        self.skip_space &= bytes.is_empty();
        self.bytes.extend(&bytes[usize::from(skipped)..]);
    }

    /// The text that no later token can change, and the stop string that has ended it.
    pub fn release(&mut self, last: bool) -> (String, Option<String>) {
        let whole = self.bytes.len() - if last { 0 } else { unfinished_bytes(&self.bytes) };
        self.held += &String::from_utf8_lossy(self.bytes.drain(..whole).as_slice());

        // The stop string that ends first wins, so the result does not depend on where tokens end.
        let found =
            self.stops.iter().filter_map(|stop| self.held.find(stop).map(|at| (at + stop.len(), at, stop)));
        let (start, stop) = found.min().map(|(_, start, stop)| (start, stop.clone())).unzip();
        let may_start_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let undecided = self.held.char_indices().map(|(at, _)| at).find(may_start_stop).filter(|_| !last);
        let end = start.or(undecided).unwrap_or(self.held.len());
        (self.held.drain(..end).collect(), stop)
    }
}

/// How many bytes at the end are a valid start of a character, and not all of it.
fn unfinished_bytes(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) { tail.len() } else { 0 }
}
