//! An HTTP listener whose clients can use up neither memory nor descriptors, nor keep others out.
//!
//! Any local user can connect. So connections are limited in time, and in number: beyond that the
//! oldest makes way, since an honest request is over in a moment.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::Router;
use axum::http::{HeaderValue, header};
use axum::response::Response;
use axum::serve::Listener;
use guard_protocol::approvals::limits::{WEB_CONNECTION_LIFE, WEB_CONNECTIONS};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::{Timeout, timeout};

pub async fn serve(listener: std::net::TcpListener, router: Router) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = Bounded { listener: TcpListener::from_std(listener)?, open: VecDeque::new() };
    // One request for each connection, so that none meets the end of its life in mid-request.
    let close = async |mut response: Response| {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        response
    };
    axum::serve(listener, router.layer(axum::middleware::map_response(close))).await
}

struct Bounded {
    listener: TcpListener,
    /// Oldest first. Dropping one ends its connection.
    open: VecDeque<oneshot::Sender<()>>,
}

impl Listener for Bounded {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        // Connections that are here already get their turn before a flood of new ones.
        tokio::task::yield_now().await;
        let (stream, peer) = Listener::accept(&mut self.listener).await;
        self.open.retain(|connection| !connection.is_closed());
        if self.open.len() == WEB_CONNECTIONS {
            self.open.pop_front();
        }
        let (keep, dropped) = oneshot::channel();
        self.open.push_back(keep);
        (Connection { stream, end: Some(Box::pin(timeout(WEB_CONNECTION_LIFE, dropped))) }, peer)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

struct Connection {
    stream: TcpStream,
    /// `None` once it has come.
    end: Option<Pin<Box<Timeout<oneshot::Receiver<()>>>>>,
}

impl Connection {
    fn stream(&mut self, cx: &mut Context) -> io::Result<Pin<&mut TcpStream>> {
        self.end.take_if(|end| end.as_mut().poll(cx).is_ready());
        self.end.as_ref().map(|_| Pin::new(&mut self.stream)).ok_or(io::ErrorKind::TimedOut.into())
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream(cx)?.poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_shutdown(cx)
    }
}
