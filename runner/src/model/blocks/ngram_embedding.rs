//! N-gram embeddings: rows that the host has looked up for the latest few tokens, gated into every residual stream.

use hotseat_checkpoint::{NgramHash, Ngrams};

use crate::Result;
use crate::model::scope::{Names, Projection, Scope};
use crate::model::{Instruction, NgramWeights, Weight};

const EMBEDDING: &str = "ple.ple_embedding";

impl Scope<'_> {
    /// Does nothing in the layers that have none.
    pub(in crate::model) fn add_ngram_embeddings(&mut self) -> Result<()> {
        let Some(sizes) = self.config().ngrams.clone().filter(|ngrams| ngrams.layer == self.index) else {
            return Ok(());
        };
        let hidden = self.config().hidden;
        let streams = self.streams();
        let query_norm = self.norm_weight(("ple_norm_query", "ple.norm_query"), streams.width)?;
        let queries = self.norm_of_streams(query_norm, hidden);

        let table = self.ngram_table(sizes.clone())?;
        let rows = self.look_up(table);
        let projections = [
            Projection { names: ("ple_key", "ple.key_proj"), rows: streams.width },
            Projection { names: ("ple_value", "ple.value_proj"), rows: hidden },
        ];
        let [keys, value] = self.linear(rows, &projections)?.split([streams.width, hidden]);
        let epsilon = self.config().norm_epsilon;
        let key_norm = self.norm_weight(("ple_norm_key", "ple.norm_key"), streams.width)?;
        self.norm_in_place(keys, key_norm, hidden, epsilon);

        let gated = self.scratch(streams.width);
        self.push(Instruction::GateByMatch { queries, keys, value, output: gated });
        self.push(Instruction::Add { input: gated, output: streams });

        let convolution_norm = self.norm_weight(("ple_norm_conv", "ple.norm_conv"), streams.width)?;
        self.norm_in_place(gated, convolution_norm, hidden, epsilon);
        let taps = self.values(("ple_conv1d", "ple.conv1d"), &[streams.width, sizes.taps])?;
        let convolved = self.convolve(gated, &taps, sizes.longest);
        self.push(Instruction::Add { input: convolved, output: streams });
        Ok(())
    }

    fn ngram_table(&mut self, sizes: Ngrams) -> Result<NgramWeights> {
        let hash = match &sizes.hash {
            Some(hash) => hash.clone(),
            None => NgramHash::new(
                self.integers(&format!("{EMBEDDING}.layer_multipliers"))?,
                self.integers(&format!("{EMBEDDING}.ngram_heads_offsets"))?,
                self.integers(&format!("{EMBEDDING}.ngram_heads_vocab_sizes"))?,
            ),
        };
        let shards = if self.is_gguf() { vec![self.table_of_model("per_layer_token_embd")?] } else { self.shards()? };
        Ok(NgramWeights { sizes, hash, shards })
    }

    /// Safetensors cut the table into runs of rows, unless it is small.
    fn shards(&mut self) -> Result<Vec<Weight>> {
        let whole = format!("{EMBEDDING}.ngram_embedding");
        if self.has(("", &whole)) {
            return Ok(vec![self.shard(("", &whole), None)?]);
        }
        let name_of = |shard: usize| format!("{whole}.shard_{shard}");
        let mut shards = vec![self.shard(("", &name_of(0)), None)?];
        while self.has(("", &name_of(shards.len()))) {
            shards.push(self.shard(("", &name_of(shards.len())), Some(shards[0].cols))?);
        }
        Ok(shards)
    }

    fn shard(&mut self, names: Names, cols: Option<usize>) -> Result<Weight> {
        self.weight_apart(names, &[self.dimension(names, 0), cols.unwrap_or(self.dimension(names, 1))])
    }
}
