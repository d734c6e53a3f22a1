//! Numbered places on the devices, KV pages or snapshots, and the prefix that each is known to hold.
//!
//! A place that nobody holds keeps its contents until it is taken again, least valued first.

use std::collections::{BTreeSet, HashMap};

use tandem_step::PAGE_TOKENS;

/// Names all the tokens up to the end of a page. The hash is cryptographic, as clients choose the tokens.
pub(super) type Key = [u8; 32];

/// Adds keys until there is one for each full page of `tokens`.
pub(super) fn extend_keys(keys: &mut Vec<Key>, tokens: &[u32]) {
    for page in &tokens.as_chunks::<PAGE_TOKENS>().0[keys.len()..] {
        keys.push(blake3::keyed_hash(keys.last().unwrap_or(&[0; 32]), bytemuck::cast_slice(page)).into());
    }
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub place: u32,
    /// The positions of the prefix that went through prefill. The others round differently.
    pub prefilled: usize,
    /// No later step had a part in it.
    pub step: u64,
}

#[derive(Clone, Default)]
struct Place {
    holders: usize,
    /// Zero if it has no key.
    value: u64,
    key: Option<Key>,
}

#[derive(Default)]
pub(super) struct Store {
    places: Vec<Place>,
    /// By value.
    unheld: BTreeSet<(u64, u32)>,
    index: HashMap<Key, Entry>,
}

impl Store {
    pub fn new(places: usize) -> Self {
        let unheld = (0..places as u32).map(|place| (0, place)).collect();
        Self { places: vec![Place::default(); places], unheld, index: HashMap::new() }
    }

    pub fn unheld(&self) -> usize {
        self.unheld.len()
    }

    pub fn is_held(&self, place: u32) -> bool {
        self.places[place as usize].holders > 0
    }

    pub fn cached(&self) -> usize {
        self.index.len()
    }

    pub fn find(&self, key: &Key) -> Option<Entry> {
        self.index.get(key).copied()
    }

    fn change(&mut self, number: u32, change: impl FnOnce(&mut Place)) {
        let place = &mut self.places[number as usize];
        self.unheld.remove(&(place.value, number));
        change(place);
        if place.holders == 0 {
            self.unheld.insert((place.value, number));
        }
    }

    /// Holds the least valued place for new contents, unless it is worth more than `most`.
    pub fn take(&mut self, most: u64) -> Option<u32> {
        let &(_, place) = self.unheld.first().filter(|(value, _)| *value <= most)?;
        if let Some(key) = self.places[place as usize].key {
            self.forget(&key);
        }
        self.hold(place);
        Some(place)
    }

    pub fn hold(&mut self, place: u32) {
        self.change(place, |place| place.holders += 1);
    }

    pub fn release(&mut self, place: u32) {
        self.change(place, |place| place.holders -= 1);
    }

    /// Says what a held place holds. If another has the same prefix, that one stays, with the new value.
    pub fn publish(&mut self, key: Key, entry: Entry, value: u64) {
        let place = self.index.entry(key).or_insert(entry).place;
        self.change(place, |place| (place.key, place.value) = (Some(key), value));
    }

    pub fn forget(&mut self, key: &Key) {
        if let Some(entry) = self.index.remove(key) {
            self.change(entry.place, |place| (place.key, place.value) = (None, 0));
        }
    }

    pub fn forget_all(&mut self) {
        Vec::from_iter(self.index.keys().copied()).iter().for_each(|key| self.forget(key));
    }

    /// What must be so when no request runs.
    pub fn is_at_rest(&self) -> bool {
        let keyed = self.places.iter().filter(|place| place.key.is_some()).count();
        let indexed = |(key, entry): (&Key, &Entry)| self.places[entry.place as usize].key == Some(*key);
        self.unheld() == self.places.len() && keyed == self.cached() && self.index.iter().all(indexed)
    }
}
