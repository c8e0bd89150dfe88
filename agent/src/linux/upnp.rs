//! Has the router forward ports to an address, by UPnP. Each address has a task.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use holdfast_crds::assignment::UpnpStatus;
use holdfast_crds::{Address, Port, Protocol};
use http_body_util::{BodyExt, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use igd_next::aio::{Gateway, Provider};
use igd_next::{AddPortError, PortMappingProtocol, RequestError, SearchOptions};
use tokio::sync::{mpsc, watch};

use crate::core::Forwarding;

/// It is short, because a router in secure mode lets nobody remove a mapping once its address is gone.
const LIFETIME: Duration = Duration::from_secs(120);
const BETWEEN_RENEWALS: Duration = Duration::from_secs(30);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(4);
const LONGEST_RESPONSE: usize = 65_536;
const DESCRIPTION: &str = "Holdfast";

tokio::task_local! {
    /// The source of this task's requests. Absent: the kernel's choice.
    static SOURCE: Option<IpAddr>;
}

/// A router in secure mode takes a mapping only from the mapped address, and the library's own client cannot choose its source.
struct FromAddress;

impl Provider for FromAddress {
    async fn send_async(url: &str, action: &str, body: &str) -> Result<String, RequestError> {
        let mut connector = HttpConnector::new();
        connector.set_local_address(SOURCE.get());
        let request = http::Request::post(url).header("SOAPAction", action).header("Content-Type", "text/xml");
        let request = request.body(body.to_owned())?;
        let exchange = async {
            let response = Client::builder(TokioExecutor::new()).build(connector).request(request).await?;
            let body = Limited::new(response.into_body(), LONGEST_RESPONSE).collect().await;
            let body = body.map_err(|error| RequestError::InvalidResponse(error.to_string()))?;
            Ok(String::from_utf8(body.to_bytes().into())?)
        };
        tokio::time::timeout(PATIENCE, exchange).await?
    }
}

pub struct Forwarder {
    /// A task ends when its sender is dropped.
    orders: BTreeMap<Address, watch::Sender<Forwarding>>,
    sender: mpsc::Sender<(Address, UpnpStatus)>,
    results: mpsc::Receiver<(Address, UpnpStatus)>,
}

impl Default for Forwarder {
    fn default() -> Self {
        let (sender, results) = mpsc::channel(16);
        Self { orders: BTreeMap::new(), sender, results }
    }
}

impl Forwarder {
    pub fn order(&mut self, address: Address, forwarding: Option<Forwarding>) {
        match (forwarding, self.orders.get(&address)) {
            (None, _) => drop(self.orders.remove(&address)),
            (Some(forwarding), Some(orders)) => drop(orders.send_replace(forwarding)),
            (Some(forwarding), None) => {
                let (orders, ordered) = watch::channel(forwarding);
                tokio::spawn(SOURCE.scope(Some(address.0), run(address, ordered, self.sender.clone())));
                self.orders.insert(address, orders);
            }
        }
    }

    /// It may be cancelled.
    pub async fn next(&mut self) -> Option<(Address, UpnpStatus)> {
        self.results.recv().await
    }
}

async fn run(address: Address, mut orders: watch::Receiver<Forwarding>, results: mpsc::Sender<(Address, UpnpStatus)>) {
    let mut mappings = Mappings { address, router: None, open: BTreeSet::new() };
    let mut status = UpnpStatus::default();
    loop {
        let order = orders.borrow_and_update().clone();
        status.error = mappings.update(&order, &mut status).await.err();
        let pause = if status.error.is_some() { AFTER_FAILURE } else { BETWEEN_RENEWALS };
        if results.send((address, status.clone())).await.is_err() {
            return;
        }
        if let Ok(Err(_)) = tokio::time::timeout(pause, orders.changed()).await {
            return;
        }
    }
}

struct Mappings {
    address: Address,
    router: Option<Gateway<FromAddress>>,
    open: BTreeSet<Port>,
}

fn protocol(port: Port) -> Option<PortMappingProtocol> {
    match port.protocol {
        Protocol::Tcp => Some(PortMappingProtocol::TCP),
        Protocol::Udp => Some(PortMappingProtocol::UDP),
        Protocol::Sctp => None,
    }
}

/// The search is from the node's own address, because the port filter would drop the answer to a multicast.
async fn find_router(own: Option<IpAddr>) -> Result<Gateway<FromAddress>, String> {
    let own = own.ok_or("the node has no IPv4 address on the link, from which to look for the router: give it one")?;
    let mut options = SearchOptions::default();
    options.bind_addr = SocketAddr::new(own, 0);
    options.timeout = Some(PATIENCE);
    let found = igd_next::aio::tokio::search_gateway(options).await.map_err(|_| {
        "no router answers UPnP: switch that on in the router, and let the node's firewall pass UDP from the router"
    })?;
    let Gateway { addr, root_url, control_url, control_schema_url, control_schema, service_type, .. } = found;
    Ok(Gateway { addr, root_url, control_url, control_schema_url, control_schema, service_type, provider: FromAddress })
}

impl Mappings {
    async fn update(&mut self, order: &Forwarding, status: &mut UpnpStatus) -> Result<(), String> {
        if order.ports.is_empty() && self.open.is_empty() {
            return Ok(());
        }
        let router = match self.router.take() {
            Some(router) => router,
            None => find_router(order.own_address).await?,
        };
        for port in self.open.extract_if(.., |port| !order.ports.contains(port)).collect::<Vec<_>>() {
            let Some(protocol) = protocol(port) else { continue };
            // The address may have left this node. If the router refuses the node's own too, the mapping lapses.
            if router.remove_port(protocol, port.port).await.is_err() {
                let _ = SOURCE.scope(None, router.remove_port(protocol, port.port)).await;
            }
        }
        let mut result = Ok(());
        for &port in &order.ports {
            let to = SocketAddr::new(self.address.0, port.port);
            let Some(protocol) = protocol(port) else {
                result = Err(format!("UPnP cannot forward {port}: forward it in the router's own settings"));
                continue;
            };
            match router.add_port(protocol, port.port, to, LIFETIME.as_secs() as u32, DESCRIPTION).await {
                Ok(()) => drop(self.open.insert(port)),
                // A router that has restarted may listen on another port, so it is looked for again.
                Err(AddPortError::RequestError(error)) if !matches!(error, RequestError::ErrorCode(..)) => {
                    return Err(format!(
                        "the router at {} does not answer UPnP: check that it is up",
                        router.addr.ip()
                    ));
                }
                Err(error) => {
                    let cure = "free that port on the router's outside, and allow it in the router's UPnP rules";
                    result = Err(format!("the router refuses to forward {port} ({:.200}): {cure}", error.to_string()));
                }
            }
        }
        if let Ok(outside) = router.get_external_ip().await {
            status.outside_address = Some(Address(outside)).filter(|outside| outside.0 != Ipv4Addr::UNSPECIFIED);
        }
        self.router = Some(router);
        result
    }
}
