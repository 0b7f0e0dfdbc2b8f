//! A body on its way through. Nothing of it is kept but what had to be read to judge it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming, SizeHint};

use crate::secrets::Scrubber;

#[derive(Default)]
pub struct Body {
    /// What has been read already.
    pub start: Vec<u8>,
    rest: Option<Incoming>,
    scrubber: Option<Scrubber>,
    trailers: Option<http::HeaderMap>,
}

impl Body {
    pub fn new(rest: Incoming, scrubber: Option<Scrubber>) -> Self {
        Self { rest: Some(rest), scrubber, ..Self::default() }
    }

    pub fn of(start: Vec<u8>) -> Self {
        Self { start, ..Self::default() }
    }

    /// Adds to `start`. Returns whether there may be more.
    pub async fn read(&mut self) -> hyper::Result<bool> {
        let Some(rest) = &mut self.rest else { return Ok(false) };
        match rest.frame().await.transpose()? {
            Some(frame) => self.start.extend(frame.data_ref().into_iter().flatten()),
            None => self.rest = None,
        }
        Ok(self.rest.is_some())
    }

    fn held(&self) -> u64 {
        (self.start.len() + self.scrubber.as_ref().map_or(0, Scrubber::held)) as u64
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        while this.start.is_empty() {
            let Some(rest) = &mut this.rest else {
                return Poll::Ready(this.trailers.take().map(Frame::trailers).map(Ok));
            };
            let frame = ready!(Pin::new(&mut *rest).poll_frame(context)).transpose()?;
            let (Some(scrubber), is_last) = (&mut this.scrubber, rest.is_end_stream()) else {
                return Poll::Ready(frame.map(Ok));
            };
            let data = frame.as_ref().and_then(Frame::data_ref);
            let is_last = is_last || data.is_none();
            this.start = scrubber.pass(data.map_or(&[], |it| it), is_last);
            this.trailers = frame.and_then(|it| it.into_trailers().ok());
            this.trailers.iter_mut().for_each(|it| scrubber.pass_headers(it));
            this.rest.take_if(|_| is_last);
        }
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut this.start).into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.held() == 0
            && self.trailers.is_none()
            && self.rest.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(Some(0), |it| it.size_hint().exact());
        rest.map_or(SizeHint::new(), |it| SizeHint::with_exact(it + self.held()))
    }
}
