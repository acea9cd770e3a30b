// An agent in JavaScript, with nothing added for avatar-engine. It needs Node 18 and no package.
import { readFileSync } from "node:fs";

const csv = readFileSync(new URL("../../tasks/shop/orders.csv", import.meta.url), "utf8");
const orders = csv.trim().split(/\r?\n/).slice(1).map((line) => {
  const [order, , name, item, amount, status] = line.split(",");
  return { order, name, item, amount, status };
});

const tools = {
  list_orders: {
    description: "The ids of a customer's orders.",
    argument: "name",
    run: (name) => orders.filter((row) => row.name === name).map((row) => row.order).join(", "),
  },
  get_order: {
    description: "The details of an order.",
    argument: "order",
    run: (order) => JSON.stringify(orders.find((row) => row.order === order)),
  },
};

const system = `You answer questions about a shop's orders. The time is ${new Date().toISOString()}.
Look everything up with the tools. Reply with the answer alone.`;

async function complete(messages) {
  const schemas = Object.entries(tools).map(([name, { description, argument }]) => {
    const properties = { [argument]: { type: "string" } };
    const parameters = { type: "object", properties, required: [argument] };
    return { type: "function", function: { name, description, parameters } };
  });
  const { OPENAI_BASE_URL, OPENAI_API_KEY, MODEL = "gpt-4.1-mini" } = process.env;
  const response = await fetch(`${OPENAI_BASE_URL}/chat/completions`, {
    method: "POST",
    headers: { "Content-Type": "application/json", Authorization: `Bearer ${OPENAI_API_KEY}` },
    body: JSON.stringify({ model: MODEL, messages, tools: schemas }),
  });
  if (!response.ok) throw new Error(await response.text());
  return (await response.json()).choices[0].message;
}

function run({ name, arguments: written }) {
  try {
    return tools[name].run(JSON.parse(written)[tools[name].argument]) || "Error: nothing was found.";
  } catch (error) {
    return `Error: ${error.message}`;
  }
}

const messages = [
  { role: "system", content: system },
  { role: "user", content: readFileSync(0, "utf8") },
];
for (let turn = 0; turn < 8; turn++) {
  const message = await complete(messages);
  messages.push(message);
  if (!message.tool_calls) {
    console.log(message.content);
    break;
  }
  for (const call of message.tool_calls) {
    messages.push({ role: "tool", tool_call_id: call.id, content: run(call.function) });
  }
}
