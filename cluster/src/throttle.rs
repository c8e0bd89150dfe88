//! Honours `Retry-After`. When the API server answers 429, all requests of that sort wait for as
//! long as it says.
//!
//! Other sorts go on, because a server that is starting refuses the watches of one kind and still
//! takes writes.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{Method, Request, Response, StatusCode};
use tokio::time::Instant;

const USUAL_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// The resource of a request, and whether it reads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sort(String, bool);

impl Sort {
    pub fn of<B>(request: &Request<B>) -> Self {
        let path: Vec<_> = request
            .uri()
            .path()
            .split('/')
            .skip_while(|part| !["api", "apis"].contains(part))
            .collect();
        let resource = match path.as_slice() {
            ["api", _, rest @ ..] | ["apis", _, _, rest @ ..] => match rest {
                ["namespaces", _, resource, ..] | [resource, ..] => resource,
                [] => "",
            },
            _ => "",
        };
        Self(resource.into(), request.method() == Method::GET)
    }
}

#[derive(Default)]
pub struct Throttle(Mutex<BTreeMap<Sort, Instant>>);

impl Throttle {
    pub async fn wait(&self, sort: &Sort) {
        let end = || self.0.lock().unwrap_or_else(PoisonError::into_inner).get(sort).copied();
        while let Some(end) = end().filter(|end| Instant::now() < *end) {
            // The requests that have waited do not all come back in the same instant.
            tokio::time::sleep_until(end + Duration::from_millis(fastrand::u64(..200))).await;
        }
    }

    pub fn note<B>(&self, sort: Sort, response: &Response<B>) {
        if response.status() == StatusCode::TOO_MANY_REQUESTS {
            let seconds = response
                .headers()
                .get(RETRY_AFTER)
                .and_then(|value| value.to_str().ok()?.parse().ok());
            let wait =
                seconds.map_or(USUAL_WAIT, Duration::from_secs).clamp(USUAL_WAIT, LONGEST_WAIT);
            self.0
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .insert(sort, Instant::now() + wait);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_sorted_by_its_resource() {
        for (path, resource) in [
            ("/api/v1/nodes/n1", "nodes"),
            ("/api/v1/namespaces?watch=true", "namespaces"),
            ("/api/v1/namespaces/shop/services/web/status", "services"),
            (
                "/k8s/clusters/c1/apis/holdfast.dev/v1alpha1/vipassignments/192.0.2.64/status",
                "vipassignments",
            ),
        ] {
            assert_eq!(
                Sort::of(&Request::patch(path).body(()).unwrap()),
                Sort(resource.into(), false)
            );
        }
    }

    #[test]
    fn the_wait_is_that_of_the_header_within_limits() {
        for (status, header, seconds) in
            [(429, "7", Some(7)), (429, "soon", Some(1)), (429, "9999", Some(30)), (503, "7", None)]
        {
            let throttle = Throttle::default();
            let sort = Sort("nodes".into(), true);
            let start = Instant::now();
            throttle.note(
                sort.clone(),
                &Response::builder().status(status).header(RETRY_AFTER, header).body(()).unwrap(),
            );
            assert_eq!(
                throttle.0.lock().unwrap().get(&sort).map(|end| (*end - start).as_secs()),
                seconds,
                "{header}"
            );
        }
    }
}
