//! Each route between ranks gives the bits that the host's sums give.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use super::subject;
use crate::conformance::ranks::{run, run_rank};
use crate::conformance::{Subject, skip};
use crate::cuda::ranks::{Nccl, Route};
use crate::{Backend, Cuda, Peers, Result};

const SHARES: [usize; 2] = [656, 347];

fn held_to(routes: &'static [Route]) -> Box<dyn Backend> {
    Box::new(Cuda { routes, ..Cuda::new(0).unwrap() })
}

#[test]
fn routes_within_a_process_agree() {
    let Ok(cuda) = subject(Some) else {
        return skip("routes_within_a_process_agree", "there is no CUDA device");
    };
    let outputs =
        |routes| run(&Subject { open: Box::new(move || held_to(routes)), ..cuda }, &[400, 256, 347], None);
    let wanted = outputs(&[Route::Host]);
    assert!(outputs(&[Route::PeerMemory]) == wanted && outputs(&[Route::HostMemory]) == wanted);
}

/// The other of two ranks, at the end of a socket.
struct Socket(usize, UnixStream);

impl Peers for Socket {
    fn rank(&self) -> usize {
        self.0
    }

    fn ranks(&self) -> usize {
        2
    }

    fn exchange(&mut self, own: &[u32], each: &mut dyn FnMut(usize, &[u32])) -> Result<()> {
        for rank in 0..2 {
            let (mut length, mut words) = (own.len().to_le_bytes(), own.to_vec());
            if rank == self.0 {
                self.1.write_all(&[&length, bytemuck::cast_slice(own)].concat()).unwrap();
            } else {
                self.1.read_exact(&mut length).unwrap();
                words.resize(usize::from_le_bytes(length), 0);
                self.1.read_exact(bytemuck::cast_slice_mut(&mut words)).unwrap();
            }
            each(rank, &words);
        }
        Ok(())
    }
}

/// NCCL takes two ranks on one card only from processes that claim to be on different hosts.
#[test]
fn nccl_agrees() {
    if let Ok(rank) = std::env::var("TANDEM_TEST_RANK") {
        let socket =
            || Socket(rank.parse().unwrap(), std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
        let [found, wanted] = [&[Route::Nccl], &[Route::Host]]
            .map(|routes| run_rank(held_to(routes), Box::new(socket()), &SHARES, false));
        assert_eq!(found.1, "sum through NCCL");
        return assert!(found.0 == wanted.0);
    }
    let _turn = crate::Device::Cuda(0).take_turn();
    if Cuda::new(0).is_err() || !Nccl::is_present() {
        return skip("nccl_agrees", "it needs a CUDA device and libnccl.so.2");
    }
    let start = |(rank, socket): (&str, UnixStream)| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg("nccl_agrees").env("TANDEM_TEST_RANK", rank).env("NCCL_HOSTID", rank);
        command.stdin(OwnedFd::from(socket)).spawn().unwrap()
    };
    let (first, second) = UnixStream::pair().unwrap();
    let endings = [("0", first), ("1", second)].map(start).map(|mut rank| rank.wait().unwrap());
    assert!(endings.iter().all(|ending| ending.success()));
}
