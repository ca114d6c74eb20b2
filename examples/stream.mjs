// Prints each value that a published generator yields. It needs Node.js 18 or later.
//
//     node examples/stream.mjs http://localhost:8000/v2/models/count '{"n": 3}'
const [model, inputs] = process.argv.slice(2);
const token = process.env.FARCALL_TOKEN;

const response = await fetch(`${model}/generate_stream`, {
  method: "POST",
  headers: token ? { Authorization: `Bearer ${token}` } : {},
  body: inputs,
});
if (!response.ok) throw new Error((await response.json()).error);

let rest = "";
for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
  const events = (rest + text).split("\n\n");
  rest = events.pop();
  for (const event of events) {
    const value = JSON.parse(event.slice(event.indexOf("data: ") + 6));
    if (event.startsWith("event: error")) throw new Error(value.error);
    console.log(JSON.stringify(value));
  }
}
