//! Cache sizes as people type them.

use std::fmt;
use std::str::FromStr;

use crate::trace::Header;
use crate::{CacheSize, Error, Geometry, MIB, ModelShape};

/// `192` slots in one pool, or a budget laid out as a live run would: `25%` of all experts, `2200MiB` or `4GiB`.
/// It displays as it was typed.
#[derive(Clone, Debug, PartialEq)]
pub struct Size {
    text: String,
    amount: Amount,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Amount {
    Slots(usize),
    Bytes(u64),
    Percent(f64),
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic() || c == '%').unwrap_or(text.len()));
        let within = |most: f64| number.trim().parse().ok().filter(|value| (0.0..=most).contains(value));
        let amount = match unit.to_ascii_lowercase().as_str() {
            "" => number.parse().ok().map(Amount::Slots),
            "%" => within(100.0).map(Amount::Percent),
            "mib" => within(1e9).map(|mib| Amount::Bytes((mib * MIB) as u64)),
            "gib" => within(1e6).map(|gib| Amount::Bytes((gib * 1024.0 * MIB) as u64)),
            _ => None,
        };
        let problem = "give a number of slots, a percentage up to 100, MiB or GiB, as in 192, 25% or 2200MiB".into();
        amount.map(|amount| Self { text: text.into(), amount }).ok_or(Error::Size { size: text.into(), problem })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Size {
    /// The cache of this size for a trace. A size of 0 is no cache, and any other that holds nothing is refused.
    pub fn lay_out(&self, header: &Header) -> Result<Geometry, Error> {
        self.lay_out_for(header, &header.shape)
    }

    /// The same for a RAM cache, over the layers of [`Header::ram_shape`]. A size of 0 reads an expert at every use.
    pub fn lay_out_ram(&self, header: &Header) -> Result<Geometry, Error> {
        self.lay_out_for(header, &header.ram_shape())
    }

    /// The size of the RAM cache of a trace's own run, if it had one. It displays in MiB.
    pub fn recorded_ram(header: &Header) -> Option<Self> {
        let bytes = header.ram.as_ref()?.bytes;
        // Rounded up, so that it gives the same slots if it is typed in.
        let mib = (bytes as f64 / MIB * 1e3).ceil() / 1e3;
        Some(Self { text: format!("{mib}MiB"), amount: Amount::Bytes(bytes) })
    }

    fn lay_out_for(&self, header: &Header, shape: &ModelShape) -> Result<Geometry, Error> {
        let refuse = |problem| Error::Size { size: self.text.clone(), problem };
        let size = match self.amount {
            Amount::Slots(slots) => CacheSize::Slots(slots),
            Amount::Bytes(_) if !header.has_sizes() => {
                return Err(refuse("the trace does not give its experts' sizes; use slots or %".into()));
            }
            Amount::Bytes(bytes) => CacheSize::Bytes(bytes),
            Amount::Percent(percent) => CacheSize::Bytes((shape.total_bytes() as f64 * percent / 100.0).ceil() as u64),
        };
        let geometry = Geometry::new(shape, size);
        if geometry.slots() == 0 && !matches!(size, CacheSize::Slots(0) | CacheSize::Bytes(0)) {
            let most = geometry.dropped().iter().map(|pool| pool.slots).max().unwrap_or(0);
            return Err(refuse(format!(
                "it gives a pool {most} slots, below the top-k of {} experts that one event uses",
                shape.top_k
            )));
        }
        Ok(geometry)
    }
}
