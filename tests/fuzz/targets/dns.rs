//! An agent's query, and a name server's response.
#![no_main]

use guard_services::dns::wire::{Answer, Request, host_name};
use hickory_proto::op::Message;

libfuzzer_sys::fuzz_target!(|messages: (&[u8], &[u8])| {
    let Some(request) = Request::parse(messages.0) else { return };
    let answer = request.question().map_or_else(
        |refusal| refusal,
        |question| {
            assert!(
                host_name(&question.name).is_none_or(|name| name.is_ascii() && name.len() <= 253)
            );
            let response = Message::from_vec(messages.1);
            response.map_or_else(
                |_| Answer::loopback(&question),
                |it| Answer::from_response(&question, &it),
            )
        },
    );
    let _ = (answer.addresses().count(), answer.aliases().count());
    let limit = request.datagram_bytes();
    assert!(request.reply(answer, limit).is_none_or(|reply| reply.len() <= limit));
});
