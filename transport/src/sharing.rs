//! Memory for a ring between two processes. It is a file with no name, passed over a socket with no path, so no other
//! user can open it and nothing is left after a kill. That the socket can be reached proves that the host is the same.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use memmap2::MmapRaw;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

use crate::bell::Bell;
use crate::ring::{BYTES, Offer, Ring};

fn is_own_user(socket: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

fn ring(file: &File, side: usize, socket: UnixStream) -> io::Result<Ring> {
    Ok(Ring::new(MmapRaw::map_raw(file)?.into(), side, Bell::new(socket)?, "shared memory"))
}

/// An offer, and what gives the ring once the other process has said that it took the offer.
pub(crate) fn offer() -> io::Result<(Offer, impl FnOnce() -> io::Result<Ring>)> {
    let offer = Offer { socket: crate::identity::random()?, proof: crate::identity::random()? };
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(offer.socket)?)?;
    listener.set_nonblocking(true)?;
    let collect = move || {
        let socket = loop {
            match listener.accept()? {
                (socket, _) if is_own_user(&socket) => break socket,
                _ => (),
            }
        };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut passed = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut passed, flags)?;
        let file = passed.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next().map(File::from),
            _ => None,
        });
        let (file, mut proof) = (file.ok_or_else(|| io::Error::other("no shared memory came"))?, [0; 16]);
        file.read_exact_at(&mut proof, BYTES as u64)?;
        if proof != offer.proof {
            return Err(io::Error::other("the shared memory is not the other process's"));
        }
        ring(&file, 0, socket)
    };
    Ok((offer, collect))
}

/// Fails unless the offer comes from this host and this user.
pub(crate) fn accept(offer: Offer) -> io::Result<Ring> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(offer.socket)?)?;
    if !is_own_user(&socket) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let file = File::from(rustix::fs::memfd_create("tandem-ring", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all_at(&offer.proof, BYTES as u64)?;
    let (files, mut space) = ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut passed = SendAncillaryBuffer::new(&mut space);
    passed.push(SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut passed, SendFlags::NOSIGNAL)?;
    ring(&file, 1, socket)
}
