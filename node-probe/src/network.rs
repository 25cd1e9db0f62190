//! RDMA and Slingshot NICs.

use gres_mapper::{Locality, PciAddress, Port};

use crate::Probe;

const NICS: &str = "/sys/class/infiniband";
const SLINGSHOT: &str = "/sys/class/cxi";
/// The first half of a GID, which has eight groups of four digits.
const SUBNET_PREFIX: usize = "fe80:0000:0000:0000".len();

impl Probe {
    /// Every port of every NIC, each kind in PCI order. One whose state cannot be read counts as down.
    pub fn ports(&self) -> Vec<Port> {
        [self.rdma_ports(), self.slingshot_ports()].concat()
    }

    fn cards(&self, class: &str) -> Vec<(String, Option<PciAddress>, Locality)> {
        let names = self.names(class).unwrap_or_default().into_iter();
        let mut cards: Vec<_> = names
            .map(|card| (self.linked_pci(&format!("{class}/{card}/device")), card))
            .collect();
        cards.sort_by_key(|(pci, _)| *pci);
        let located = |(pci, card): (Option<PciAddress>, String)| {
            (
                card,
                pci,
                pci.map(|pci| self.locality(pci)).unwrap_or_default(),
            )
        };
        cards.into_iter().map(located).collect()
    }

    /// A NIC's state and speed are those of its interface, `hsnN` or `hsiN`.
    fn slingshot_ports(&self) -> Vec<Port> {
        let port = |(card, _, locality): (String, _, Locality)| {
            let directory = format!("{SLINGSHOT}/{card}/device/net");
            let interface = self
                .names(&directory)
                .unwrap_or_default()
                .into_iter()
                .next()
                .unwrap_or_default();
            let fact = |name: &str| {
                self.fact(&format!("{directory}/{interface}/{name}"))
                    .unwrap_or_default()
            };
            let mut port = Port::slingshot(&card, fact("speed").parse::<u32>().unwrap_or(0) / 1000);
            port.active = match fact("operstate").as_str() {
                "up" => true,
                "unknown" => fact("carrier") == "1",
                _ => false,
            };
            port.locality = locality;
            port
        };
        self.cards(SLINGSHOT).into_iter().map(port).collect()
    }

    fn rdma_ports(&self) -> Vec<Port> {
        let mut ports = Vec::new();
        for (card, pci, locality) in self.cards(NICS) {
            // InfiniBand and RoCE NICs are channel adapters. iWARP is "4: RNIC", and EFA "7: unspecified".
            let is_adapter = self
                .fact(&format!("{NICS}/{card}/node_type"))
                .is_ok_and(|kind| kind == "1: CA");
            let physical = self.linked_pci(&format!("{NICS}/{card}/device/physfn"));
            let adapter = physical.or(pci);
            for number in self
                .numbered(&format!("{NICS}/{card}/ports"), "")
                .unwrap_or_default()
            {
                let fact = |name: &str| {
                    self.fact(&format!("{NICS}/{card}/ports/{number}/{name}"))
                        .unwrap_or_default()
                };
                let rate = fact("rate")
                    .split([' ', '.'])
                    .next()
                    .and_then(|rate| rate.parse().ok());
                let mut port = Port::new(&card, number, rate.unwrap_or(0));
                port.active = fact("state").starts_with("4:");
                port.infiniband = fact("link_layer") == "InfiniBand";
                if port.infiniband && port.active {
                    port.subnet = fact("gids/0").get(..SUBNET_PREFIX).map(str::to_owned);
                }
                port.foreign_transport = !is_adapter && !port.infiniband;
                port.adapter = adapter.map(PciAddress::first_function);
                port.virtual_function = physical.is_some();
                port.locality = locality.clone();
                ports.push(port);
            }
        }
        ports
    }

    /// The network interfaces of a NIC, such as `ib0`.
    pub fn interfaces(&self, card: &str) -> Vec<String> {
        self.names(&format!("{NICS}/{card}/device/net"))
            .unwrap_or_default()
    }
}
