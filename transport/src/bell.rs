//! How one side of a ring wakes the other.

use std::io::{self, Read, Write};

cfg_select! {
    unix => {
        use std::os::unix::net::UnixStream as Socket;
        pub(crate) use tokio::net::UnixStream as Awaited;

        fn sockets() -> io::Result<(Socket, Socket)> {
            Socket::pair()
        }
    }
    _ => {
        use std::net::TcpStream as Socket;
        pub(crate) use tokio::net::TcpStream as Awaited;

        fn sockets() -> io::Result<(Socket, Socket)> {
            let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
            let (one, (other, caller)) = (Socket::connect(listener.local_addr()?)?, listener.accept()?);
            if caller != one.local_addr()? {
                return Err(io::Error::other("another program connected first"));
            }
            one.set_nodelay(true).and(other.set_nodelay(true)).map(|()| (one, other))
        }
    }
}

/// One end of a socket on which a side can sleep. The system closes it when a process dies, which wakes the other end.
pub(crate) struct Bell(Socket);

impl Bell {
    pub fn new(socket: Socket) -> io::Result<Self> {
        socket.set_nonblocking(true).map(|()| Self(socket))
    }

    pub fn pair() -> io::Result<[Self; 2]> {
        let (one, other) = sockets()?;
        Ok([Self::new(one)?, Self::new(other)?])
    }

    /// For a thread to wait on.
    pub fn socket(&self) -> &Socket {
        &self.0
    }

    /// For a task to wait on.
    pub fn awaited(&self) -> io::Result<Awaited> {
        Awaited::from_std(self.0.try_clone()?)
    }

    pub fn ring(&self) {
        // A full socket is ringing already, and a closed one has nobody to wake.
        (&self.0).write_all(&[0]).ok();
    }

    /// Returns whether the other end is still there.
    pub fn silence(&self) -> bool {
        loop {
            match (&self.0).read(&mut [0; 64]) {
                Ok(0) => return false,
                Ok(_) => (),
                Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
            }
        }
    }

    pub fn hang_up(&self) {
        self.0.shutdown(std::net::Shutdown::Both).ok();
    }
}
