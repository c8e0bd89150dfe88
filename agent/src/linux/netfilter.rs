//! A socket to netfilter, for batches, dumps and events.

use std::io::{self, Read};
use std::time::Duration;

use holdfast_crds::Family;
use netlink_packet_netfilter::nftables::{
    DataAttribute, ListAttribute, NfTablesMessage, SetElementAttribute, SetElementList,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner};
use nix::sys::socket::{setsockopt, sockopt};
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkMessage,
    NetlinkPayload, NlasIterator,
};
use socket2::{Domain, Protocol, Socket, Type};

/// The length of the header that comes before a netfilter message's attributes.
const HEADER_LENGTH: usize = 4;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;

pub struct Message {
    flags: u16,
    content: NetfilterMessage,
}

impl Message {
    /// `family` is one of the `NFPROTO` numbers.
    pub fn new(family: i32, flags: u16, content: impl Into<NetfilterMessageInner>) -> Self {
        Self {
            flags,
            content: NetfilterMessage::new(
                NetfilterHeader::new((family as u8).into(), 0, 0),
                content,
            ),
        }
    }

    fn batch_edge(edge: ControlMessage) -> Self {
        let mut message = Self::new(libc::NFPROTO_UNSPEC, 0, edge);
        message.content.header.res_id = libc::NFNL_SUBSYS_NFTABLES as u16;
        message
    }

    pub fn encode(&self, sequence: u32, acknowledge: bool, to: &mut Vec<u8>) {
        let mut packet = NetlinkMessage::from(self.content.clone());
        packet.header.flags = NLM_F_REQUEST | self.flags | if acknowledge { NLM_F_ACK } else { 0 };
        packet.header.sequence_number = sequence;
        packet.finalize();
        let start = to.len();
        to.resize(start + packet.buffer_len(), 0);
        packet.serialize(&mut to[start..]);
    }
}

/// One message of the kernel's answer. The message is parsed only if its content is needed.
pub struct Reply<'a>(pub &'a [u8]);

impl Reply<'_> {
    pub fn mentions(&self, text: &str) -> bool {
        self.0.windows(text.len()).any(|bytes| bytes == text.as_bytes())
    }

    /// The `NFPROTO` number of the table that the message is about. The number follows the netlink
    /// header.
    pub fn family(&self) -> Option<i32> {
        NetlinkBuffer::new_checked(self.0).ok()?.payload().first().map(|family| i32::from(*family))
    }

    /// The number of elements in one part of a set's dump.
    ///
    /// This avoids [`Self::content`], which takes quadratic time: for each element,
    /// netlink-packet-netfilter 0.4 formats the whole list into an error message that it then
    /// discards. The agent cannot answer other nodes during that time.
    pub fn count_set_elements(&self) -> usize {
        let Ok(packet) = NetlinkBuffer::new_checked(self.0) else { return 0 };
        NlasIterator::new(packet.payload().get(HEADER_LENGTH..).unwrap_or_default())
            .map_while(Result::ok)
            .filter(|attribute| attribute.kind() == NFTA_SET_ELEM_LIST_ELEMENTS)
            .map(|list| NlasIterator::new(list.value()).map_while(Result::ok).count())
            .sum()
    }

    /// The keys in one part of a small set's dump.
    pub fn set_keys(&self) -> Vec<Vec<u8>> {
        let Some(NetfilterMessageInner::NfTables(NfTablesMessage::NewSetElement(message))) =
            self.content()
        else {
            return Vec::new();
        };
        let mut keys = Vec::new();
        for attribute in message.attributes {
            let SetElementList::Elements(elements) = attribute else { continue };
            for element in elements {
                if let ListAttribute::Element(parts) = element
                    && let Some(SetElementAttribute::Key(DataAttribute::Value(key))) = parts.first()
                {
                    keys.push(key.clone());
                }
            }
        }
        keys
    }

    pub fn content(&self) -> Option<NetfilterMessageInner> {
        match NetlinkMessage::<NetfilterMessage>::deserialize(self.0).ok()?.payload {
            NetlinkPayload::InnerMessage(message) => Some(message.inner),
            _ => None,
        }
    }
}

pub struct Netfilter {
    socket: Socket,
    sequence: u32,
}

pub fn socket() -> io::Result<Socket> {
    Socket::new(
        Domain::from(libc::AF_NETLINK),
        Type::RAW,
        Some(Protocol::from(libc::NETLINK_NETFILTER)),
    )
}

pub fn protocol_family(family: Family) -> i32 {
    if family == Family::IPv4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 }
}

fn error_code(packet: &NetlinkBuffer<&[u8]>) -> i32 {
    packet.payload().first_chunk().map_or(0, |code| i32::from_ne_bytes(*code))
}

/// What the message that ends the kernel's answer says.
pub fn outcome(packet: &NetlinkBuffer<&[u8]>) -> io::Result<()> {
    match error_code(packet) {
        code if code < 0 => Err(io::Error::from_raw_os_error(-code)),
        _ => Ok(()),
    }
}

/// The netlink messages in one datagram.
pub fn messages(mut rest: &[u8]) -> impl Iterator<Item = io::Result<&[u8]>> {
    std::iter::from_fn(move || {
        let all = Some(std::mem::take(&mut rest)).filter(|all| !all.is_empty())?;
        let Ok(packet) = NetlinkBuffer::new_checked(all) else {
            return Some(Err(io::Error::other("the kernel's answer is cut short")));
        };
        let length = packet.length() as usize;
        rest = all.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(Ok(&all[..length]))
    })
}

impl Netfilter {
    pub fn open() -> io::Result<Self> {
        let socket = socket()?;
        socket.set_read_timeout(Some(Duration::from_secs(2)))?;
        // A batch must fit the send buffer whole.
        if setsockopt(&socket, sockopt::SndBufForce, &(32 << 20)).is_err() {
            socket.set_send_buffer_size(32 << 20)?;
        }
        Ok(Self { socket, sequence: 0 })
    }

    /// Applies nftables messages, all or none.
    pub fn commit(&mut self, messages: &[Message]) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut batch = Vec::new();
        Message::batch_edge(ControlMessage::BatchBegin).encode(self.sequence, false, &mut batch);
        for (place, message) in messages.iter().enumerate() {
            // The kernel reports any error before it acknowledges the last message.
            message.encode(self.sequence, place + 1 == messages.len(), &mut batch);
        }
        Message::batch_edge(ControlMessage::BatchEnd).encode(self.sequence, false, &mut batch);
        self.exchange(&batch, |_| {})
    }

    /// Sends one message, and passes each reply to `each`.
    pub fn ask(&mut self, message: &Message, each: impl FnMut(Reply)) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut bytes = Vec::new();
        message.encode(self.sequence, message.flags & NLM_F_DUMP == 0, &mut bytes);
        self.exchange(&bytes, each)
    }

    /// Sends messages that each succeed or fail alone. Returns whether each has succeeded. The
    /// kernel's errors must fit the receive buffer, which has room for about a hundred.
    pub fn try_each(&mut self, messages: &[Message]) -> io::Result<Vec<bool>> {
        let first = self.sequence.wrapping_add(1);
        let mut bytes = Vec::new();
        let mut succeeded = vec![true; messages.len()];
        for (place, message) in messages.iter().enumerate() {
            self.sequence = self.sequence.wrapping_add(1);
            message.encode(self.sequence, place + 1 == messages.len(), &mut bytes);
        }
        self.socket.send(&bytes)?;
        let mut buffer = [0; 1024];
        loop {
            let length = (&self.socket).read(&mut buffer)?;
            let packet = NetlinkBuffer::new_checked(&buffer[..length]).map_err(io::Error::other)?;
            if let Some(result) =
                succeeded.get_mut(packet.sequence_number().wrapping_sub(first) as usize)
            {
                *result = error_code(&packet) == 0;
            }
            if packet.sequence_number() == self.sequence {
                return Ok(succeeded);
            }
        }
    }

    fn exchange(&mut self, request: &[u8], mut each: impl FnMut(Reply)) -> io::Result<()> {
        self.socket.send(request)?;
        let mut buffer = vec![0; 32 << 10];
        loop {
            let length = (&self.socket).read(&mut buffer)?;
            for bytes in messages(&buffer[..length]) {
                let bytes = bytes?;
                let packet = NetlinkBuffer::new(bytes);
                match packet.message_type() {
                    _ if packet.sequence_number() != self.sequence => {}
                    NLMSG_ERROR | NLMSG_DONE => return outcome(&packet),
                    _ => each(Reply(bytes)),
                }
            }
        }
    }
}

/// The socket, which is opened when it is first needed.
pub fn open(netfilter: &mut Option<Netfilter>) -> io::Result<&mut Netfilter> {
    match netfilter {
        Some(netfilter) => Ok(netfilter),
        None => Ok(netfilter.insert(Netfilter::open()?)),
    }
}

#[cfg(test)]
mod tests {
    use netlink_packet_netfilter::nftables::SetElementMessage;

    use super::*;

    #[test]
    fn the_elements_of_a_set_are_counted_without_its_other_attributes() {
        for count in [0, 1, 1000] {
            let elements =
                SetElementList::Elements(vec![ListAttribute::Element(Vec::new()); count]);
            let attributes = vec![
                SetElementList::Table("holdfast".into()),
                SetElementList::Set("ports".into()),
                elements,
            ];
            let dump = NfTablesMessage::NewSetElement(SetElementMessage { attributes });
            let mut bytes = Vec::new();
            Message::new(libc::NFPROTO_INET, 0, dump).encode(1, false, &mut bytes);

            assert_eq!(Reply(&bytes).count_set_elements(), count);
            assert_eq!(
                Reply(&bytes[..bytes.len() - 1]).count_set_elements(),
                0,
                "a message that is cut short"
            );
        }
    }
}
