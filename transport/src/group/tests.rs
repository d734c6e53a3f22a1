use std::thread;

use super::*;
use crate::Token;
use crate::node::on_loopback;

/// Each rank's node, and the first node that counts as being on another host.
type Layout = ([usize; 3], usize);
const LAYOUTS: [Layout; 4] = [([0, 0, 0], 3), ([0, 1, 2], 3), ([0, 0, 1], 1), ([0, 1, 2], 2)];

/// For each rank, what makes its group in a lane.
fn seats((places, far): Layout) -> Vec<impl Fn(u8) -> Group + Send + use<>> {
    let token = Token::generate().unwrap();
    let nodes: Vec<_> = (0..3).map(|place| on_loopback(&token, place >= far)).collect();
    let addresses: Vec<_> = places.iter().map(|&place| Some(nodes[place].1)).collect();
    let seat = |(rank, &place): (usize, &usize)| {
        let (node, addresses) = (nodes[place].0.clone(), addresses.clone());
        move |lane| node.group(GroupId { plan: 0, stage: 0, lane }, rank, &addresses)
    };
    places.iter().enumerate().map(seat).collect()
}

fn on_each<T: Send>(layout: Layout, work: impl Fn(Group) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let ranks: Vec<_> =
            seats(layout).into_iter().map(|seat| scope.spawn(move || work(seat(0)))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn words(rank: usize, round: usize) -> Vec<u32> {
    let length = if round == 7 { 140_000 * rank } else { (round * 977 + rank * 131) % 3000 * (round % 3) };
    (0..length).map(|index| (index * 31 + round * 7 + rank) as u32).collect()
}

fn ping(group: &mut Group) -> Result<(), LinkError> {
    group.exchange(&[1], &mut |_, _| ())
}

#[test]
fn every_rank_gets_all_words_in_order_over_each_medium() {
    let media = LAYOUTS.map(|layout| {
        let media = on_each(layout, |mut group| {
            for round in 0..100 {
                let mut got = Vec::new();
                let own = words(group.rank(), round);
                group.exchange(&own, &mut |rank, words| got.push((rank, words.to_vec()))).unwrap();
                assert!(got.into_iter().eq((0..3).map(|rank| (rank, words(rank, round)))), "round {round}");
            }
            group.media()
        });
        media[0].clone()
    });
    let shared = if cfg!(target_os = "linux") { "shared memory" } else { "QUIC" };
    assert_eq!(media, [["memory"; 2], [shared; 2], ["memory", "QUIC"], [shared, "QUIC"]]);
}

#[test]
fn lanes_are_independent() {
    for layout in LAYOUTS {
        thread::scope(|scope| {
            for (seat, lane) in seats(layout).iter().flat_map(|seat| [(seat, 0), (seat, 1)]) {
                let mut group = seat(lane);
                scope.spawn(move || {
                    for _ in 0..10 + lane {
                        group
                            .exchange(&[lane.into()], &mut |_, words| assert_eq!(words, [u32::from(lane)]))
                            .unwrap();
                    }
                });
            }
        });
    }
}

#[test]
fn a_rank_that_leaves_fails_the_others_even_before_they_have_met() {
    for (layout, leaver, rounds) in
        LAYOUTS.into_iter().flat_map(|one| [(one, 0, 0), (one, 2, 0), (one, 2, 3)])
    {
        on_each(layout, |mut group| {
            (0..rounds).for_each(|_| ping(&mut group).unwrap());
            if group.rank() != leaver {
                std::assert_matches!(ping(&mut group), Err(LinkError::Rank { .. }));
                std::assert_matches!(ping(&mut group), Err(LinkError::Closed));
            }
        });
    }
}

#[test]
fn closing_wakes_a_rank_that_waits_and_fails_the_others() {
    for (layout, met) in LAYOUTS.into_iter().flat_map(|layout| [(layout, false), (layout, true)]) {
        let mut groups: Vec<_> = seats(layout).iter().map(|seat| seat(0)).collect();
        thread::scope(|scope| {
            groups.iter_mut().filter(|_| met).for_each(|group| drop(scope.spawn(|| ping(group).unwrap())));
        });
        let closer = groups[2].closer();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| groups[2].exchange_when_ready(&[], &mut |_, _| ()));
            thread::sleep(Duration::from_millis(20));
            closer.close();
            assert!(waiter.join().unwrap().is_err());
        });
        // What it had sent is good for one exchange at most.
        thread::scope(|scope| {
            for group in &mut groups[..2] {
                scope.spawn(|| assert!(ping(group).and_then(|()| ping(group)).is_err()));
            }
        });
    }
}

#[test]
fn a_slow_rank_is_waited_for_but_not_for_ever() {
    on_each(LAYOUTS[3], |mut group| {
        // Longer than a silent connection lives.
        thread::sleep(Duration::from_secs(if group.rank() == 1 { 4 } else { 0 }));
        ping(&mut group).unwrap();
    });
    let error = seats(LAYOUTS[0])[0](0).gather(&[], Some(Duration::from_millis(30)), &mut |_, _| ());
    assert!(error.unwrap_err().to_string().contains("rank 1 failed: it has not answered"));
}

#[test]
fn a_rank_at_another_exchange_is_refused() {
    for layout in LAYOUTS {
        let errors = on_each(layout, |mut group| {
            group.exchanges = u32::from(group.rank() == 2);
            ping(&mut group).unwrap_err().to_string()
        });
        assert!(errors.iter().any(|error| error.contains("was due")), "{errors:?}");
    }
}

#[test]
fn damaged_words_in_a_ring_are_refused() {
    for (header, refusal) in [([0, 1, 0, 0], "checksum"), ([0, u32::MAX, 0, 0], "too many")] {
        let node = Node::default();
        let id = GroupId { plan: 0, stage: 0, lane: 0 };
        let mut group = node.group(id, 0, &[None; 2]);
        let (_open, closed) = watch::channel(false);
        let events = node.pair(Pair { group: id, low: 0, high: 1 }, 1, None, closed).unwrap();
        let Ok(pairing::Event::Near(mut ring)) = events.queue.recv() else { panic!("no ring came") };
        assert_eq!(ring.push(bytemuck::cast_slice::<u32, u8>(&header)) + ring.push(&[5; 4]), 20);
        assert!(ping(&mut group).unwrap_err().to_string().contains(refusal));
    }
}
