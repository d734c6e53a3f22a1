//! Times a hop and an exchange between two processes on this host: `cargo bench -p tandem-transport`.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tandem_transport::{Cargo, Frame, GroupId, Identity, Mailbox, Node, Token};

/// The one that `tandem` has.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Values, how often, and whether they are polled for: decode steps, and prefill steps.
const SIZES: [(usize, usize, bool); 4] =
    [(5120, 1000, false), (5120, 1000, true), (1 << 20, 20, false), (20 << 20, 5, false)];
/// Between hops, so that threads fall asleep as they do while a stage computes.
const REST: Duration = Duration::from_millis(1);

fn report(what: &str, values: usize, mut times: Vec<Duration>) {
    times.sort();
    let [median, slow] = [times.len() / 2, times.len() * 9 / 10].map(|index| times[index]);
    println!("{what:12} of {:>6} KiB: median {median:>9.1?}, 90th percentile {slow:>9.1?}", values / 256);
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let parent = std::env::var("BENCH_PARENT").ok();
    let parent = parent.as_ref().and_then(|parent| parent.split_once(' '));
    let token = parent.map_or_else(|| Ok(Token::generate().unwrap()), |(token, _)| token.parse())?;
    let node = Node::bind(([127, 0, 0, 1], 0).into(), &Identity::new(&token))?;
    let (rank, mailbox) = (usize::from(parent.is_some()), Mailbox { plan: 0, stage: 0 });
    let mut inbox = node.inbox(mailbox);
    let mut port = parent.map_or(String::new(), |(_, port)| port.into());
    if rank == 0 {
        let mut child = Command::new(std::env::current_exe()?);
        child.env("BENCH_PARENT", format!("{token} {}", node.port())).stdout(Stdio::piped());
        BufReader::new(child.spawn()?.stdout.unwrap()).read_line(&mut port)?;
    } else {
        println!("{}", node.port());
    }
    let other = Some(SocketAddr::from(([127, 0, 0, 1], port.trim().parse()?)));
    let (runtime, (outlet, carry)) = (tokio::runtime::Runtime::new()?, node.link(other, mailbox));
    runtime.spawn(carry);
    let mut group = node.group(GroupId { plan: 0, stage: 0, lane: 0 }, rank, &[other; 2]);

    let mut number = 0;
    for (values, rounds, urgent) in SIZES {
        let (mut hops, mut exchanges, words) = (Vec::new(), Vec::new(), vec![1; values]);
        for _ in 0..rounds {
            if rank == 0 {
                let frame = Frame {
                    number,
                    cargo: Cargo::Sampled(Vec::new(), Default::default()),
                    rows: vec![1.0; values],
                    rows_sum: 0,
                    urgent,
                };
                std::thread::sleep(REST);
                let start = Instant::now();
                outlet.send(frame);
                inbox.blocking_receive()?;
                hops.push(start.elapsed() / 2);
            } else {
                outlet.send(inbox.blocking_receive()?);
            }
            number += 1;
        }
        for _ in 0..rounds {
            let start = Instant::now();
            group.exchange(&words, &mut |_, _| ())?;
            exchanges.push(start.elapsed());
        }
        if rank == 0 {
            report(if urgent { "a polled hop" } else { "a hop" }, values, hops);
            report("an exchange", values, exchanges);
        }
    }
    if rank == 0 {
        println!("through {}", group.media()[0]);
    }
    Ok(())
}
