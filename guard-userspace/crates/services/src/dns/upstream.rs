//! Asks the machine's own name servers.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hickory_proto::op::{Message, MessageType, Query, ResponseCode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

use super::resolv_conf::ResolvConf;
use super::wire::{Answer, Question, edns};

/// Some servers send more than they were offered.
const DATAGRAM_BYTES: usize = 4096;

#[derive(Default)]
pub struct Upstream {
    /// The server to try first. A client waits for us no longer than we wait for a dead server,
    /// so without this it would never get as far as the second one.
    first: AtomicUsize,
}

impl Upstream {
    pub async fn ask(&self, conf: &ResolvConf, question: &Question) -> Answer {
        let (count, first) = (conf.servers.len(), self.first.load(Relaxed));
        for turn in first..first + count * conf.attempts as usize {
            let server = conf.servers[turn % count];
            let exchange = ask_server(server, question, conf.tcp_only);
            match tokio::time::timeout(conf.timeout, exchange).await {
                Ok(Ok(response)) => match response.response_code {
                    ResponseCode::NoError | ResponseCode::NXDomain => {
                        return Answer::from_response(question, &response);
                    }
                    code => tracing::debug!("the name server {server} says: {code}"),
                },
                Ok(Err(error)) => tracing::debug!("the name server {server} failed: {error}"),
                Err(_) => self.first.store((turn + 1) % count, Relaxed),
            }
        }
        Answer::FAILURE
    }
}

async fn ask_server(server: SocketAddr, question: &Question, tcp: bool) -> io::Result<Message> {
    // This takes a random id.
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(question.name.clone(), question.kind));
    if !tcp {
        let mut extended = query.clone();
        extended.set_edns(edns());
        let response = over_udp(server, &extended).await?;
        // A server that doesn't know EDNS finds the query malformed.
        if !response.truncation && response.response_code != ResponseCode::FormErr {
            return Ok(response);
        }
    }
    let mut stream = TcpStream::connect(server).await?;
    write_frame(&mut stream, &query.to_vec().map_err(io::Error::other)?).await?;
    let response = response_to(&query, &read_frame(&mut stream).await?).filter(|r| !r.truncation);
    response.ok_or_else(|| io::Error::other("its response doesn't match the query"))
}

/// Each query has a socket of its own, so that its port is as hard to guess as its id.
async fn over_udp(server: SocketAddr, query: &Message) -> io::Result<Message> {
    let socket = match server {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?,
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).await?,
    };
    socket.connect(server).await?;
    socket.send(&query.to_vec().map_err(io::Error::other)?).await?;
    let mut buffer = vec![0; DATAGRAM_BYTES];
    loop {
        let length = socket.recv(&mut buffer).await?;
        if let Some(response) = response_to(query, &buffer[..length]) {
            return Ok(response);
        }
    }
}

fn response_to(query: &Message, bytes: &[u8]) -> Option<Message> {
    let response = Message::from_vec(bytes).ok().or_else(|| cut_short(bytes))?;
    // Errors and truncated responses may lack the question. Nothing in them is used.
    let unusable = response.truncation
        || !matches!(response.response_code, ResponseCode::NoError | ResponseCode::NXDomain);
    let matches = response.message_type == MessageType::Response
        && response.id == query.id
        && (response.queries == query.queries || unusable && response.queries.is_empty());
    matches.then_some(response)
}

/// The header of a truncated response that ends in the middle of a record.
fn cut_short(bytes: &[u8]) -> Option<Message> {
    let without_counts = [bytes.get(..4)?, &[0; 8]].concat();
    Message::from_vec(&without_counts).ok().filter(|header| header.truncation)
}

/// Reads one message of DNS over TCP.
pub async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

pub async fn write_frame(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    let length = u16::try_from(bytes.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), bytes].concat()).await
}
