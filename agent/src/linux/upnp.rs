//! Carries out requests to a router by UPnP.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use holdfast_crds::{Address, Port, Protocol};
use http_body_util::{BodyExt, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use igd_next::aio::{Gateway, Provider};
use igd_next::{AddPortError, PortMappingProtocol, RequestError, SearchOptions};
use tokio::task::JoinSet;

use crate::model::upnp::{Reply, Request};
use crate::upnp::LIFETIME;

const PATIENCE: Duration = Duration::from_secs(4);
const LONGEST_RESPONSE: usize = 65_536;
const DESCRIPTION: &str = "Holdfast";

tokio::task_local! {
    /// The source of this task's requests. With `None`, the kernel chooses.
    static SOURCE: Option<IpAddr>;
}

/// A router in secure mode takes a mapping only from the mapped address, and the library's own
/// client cannot choose its source.
struct FromAddress;

impl Provider for FromAddress {
    async fn send_async(url: &str, action: &str, body: &str) -> Result<String, RequestError> {
        let mut connector = HttpConnector::new();
        connector.set_local_address(SOURCE.get());
        let request = http::Request::post(url)
            .header("SOAPAction", action)
            .header("Content-Type", "text/xml");
        let request = request.body(body.to_owned())?;
        let exchange = async {
            let response =
                Client::builder(TokioExecutor::new()).build(connector).request(request).await?;
            let body = Limited::new(response.into_body(), LONGEST_RESPONSE).collect().await;
            let body = body.map_err(|error| RequestError::InvalidResponse(error.to_string()))?;
            Ok(String::from_utf8(body.to_bytes().into())?)
        };
        tokio::time::timeout(PATIENCE, exchange).await?
    }
}

type Router = Arc<Gateway<FromAddress>>;

#[derive(Default)]
pub struct UpnpClient {
    routers: BTreeMap<Address, Router>,
    /// A search ends with the router that it has found.
    requests: JoinSet<(Address, Reply, Option<Router>)>,
}

impl UpnpClient {
    pub fn send(&mut self, address: Address, request: Request) {
        if let Request::Search(own) = request {
            self.requests.spawn(async move {
                let router = search(own).await;
                let reply = router
                    .as_ref()
                    .map_or(Reply::NoAnswer, |router| Reply::Address(Address(router.addr.ip())));
                (address, reply, router)
            });
        } else if request == Request::Forget {
            self.routers.remove(&address);
        } else if let Some(router) = self.routers.get(&address).cloned() {
            let source =
                (!matches!(request, Request::Remove { as_node: true, .. })).then_some(address.0);
            self.requests.spawn(SOURCE.scope(source, async move {
                (address, ask(&router, address, request).await, None)
            }));
        }
    }

    /// This may be cancelled.
    pub async fn next(&mut self) -> Option<(Address, Reply)> {
        let (address, reply, router) = self.requests.join_next().await?.ok()?;
        self.routers.extend(router.map(|router| (address, router)));
        Some((address, reply))
    }
}

async fn search(own: IpAddr) -> Option<Router> {
    let mut options = SearchOptions::default();
    options.bind_addr = SocketAddr::new(own, 0);
    options.timeout = Some(PATIENCE);
    let found = igd_next::aio::tokio::search_gateway(options).await.ok()?;
    let Gateway {
        addr,
        root_url,
        control_url,
        control_schema_url,
        control_schema,
        service_type,
        ..
    } = found;
    Some(
        Gateway {
            addr,
            root_url,
            control_url,
            control_schema_url,
            control_schema,
            service_type,
            provider: FromAddress,
        }
        .into(),
    )
}

async fn ask(router: &Router, address: Address, request: Request) -> Reply {
    let protocol = |port: Port| {
        if port.protocol == Protocol::Udp {
            PortMappingProtocol::UDP
        } else {
            PortMappingProtocol::TCP
        }
    };
    match request {
        Request::Add(port) => {
            let to = SocketAddr::new(address.0, port.port);
            let add =
                |lifetime| router.add_port(protocol(port), port.port, to, lifetime, DESCRIPTION);
            let added = match add(LIFETIME.as_secs() as u32).await {
                Err(AddPortError::OnlyPermanentLeasesSupported) => add(0).await,
                added => added,
            };
            match added {
                Ok(()) => Reply::Done,
                Err(AddPortError::RequestError(error))
                    if !matches!(error, RequestError::ErrorCode(..)) =>
                {
                    Reply::NoAnswer
                }
                Err(error) => Reply::Refused(error.to_string()),
            }
        }
        Request::Remove { port, .. } => router
            .remove_port(protocol(port), port.port)
            .await
            .map_or(Reply::NoAnswer, |()| Reply::Done),
        _ => router
            .get_external_ip()
            .await
            .map_or(Reply::NoAnswer, |outside| Reply::Address(Address(outside))),
    }
}
