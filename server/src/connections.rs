//! Accepting connections, and dropping those whose clients keep the server waiting.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_io_timeout::TimeoutWriter;

/// How long the last reply has to reach a slow client, once the server has stopped.
const GRACE: Duration = Duration::from_secs(5);

/// Serves until the sender of `stopped` is dropped.
pub(crate) async fn accept(
    listener: std::net::TcpListener,
    router: Router,
    timeout: Duration,
    mut stopped: watch::Receiver<()>,
) -> std::io::Result<()> {
    let mut listener = TcpListener::from_std(listener)?;
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            // Unlike tokio's own `accept`, axum's waits and tries again when file descriptors have run out.
            (socket, _) = Listener::accept(&mut listener) => {
                connections.spawn(converse(socket, router.clone(), timeout, stopped.clone()));
            }
            Some(_) = connections.join_next() => {}
            _ = stopped.changed() => break,
        }
    }
    drop(listener);
    _ = tokio::time::timeout(GRACE, async { while connections.join_next().await.is_some() {} }).await;
    Ok(())
}

/// Serves one connection. Its failure concerns only its client, whose request is cancelled by being dropped.
///
/// Reads have no timeout of their own, since a client rightly says nothing while it waits for a reply. Instead hyper
/// times the wait for a request's headers, which covers an idle connection too, and `body.rs` times the body.
async fn converse(socket: TcpStream, router: Router, timeout: Duration, mut stopped: watch::Receiver<()>) {
    // A token is a small packet, and should not wait for the next.
    _ = socket.set_nodelay(true);
    let mut socket = TimeoutWriter::new(socket);
    socket.set_timeout(Some(timeout));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(timeout)
        .serve_connection(TokioIo::new(Box::pin(socket)), TowerToHyperService::new(router));
    let mut connection = pin!(connection);
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = stopped.changed() => connection.as_mut().graceful_shutdown(),
    }
    _ = connection.await;
}
