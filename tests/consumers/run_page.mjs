// Fills in the example page in headless Chromium, and prints what it shows, as JSON.
import { join } from "node:path";
import { chromium } from "playwright-core";

const { browser: executablePath, url, fields } = JSON.parse(process.argv[2]);
// WebGPU on the browser's own driver in software.
const args = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];
const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage();
  page.on("console", (message) => console.error(message.text()));
  // The page takes its libraries from a CDN. Here they come from the installed packages.
  await page.route("https://cdn.jsdelivr.net/npm/**", (route) => {
    const [, name, file] = route.request().url().match(/npm\/(.+)@[^/]+\/(.*)/);
    return route.fulfill({ path: join(import.meta.dirname, "node_modules", name, file) });
  });
  await page.goto(url);
  for (const [name, value] of Object.entries(fields)) {
    const field = page.locator(`[name=${name}]`);
    const isList = await field.evaluate((element) => element.tagName === "SELECT");
    await (isList ? field.selectOption(value) : field.fill(value));
  }
  await page.click("button");
  const output = page.locator("output[data-state=done], output[data-state=failed]");
  await output.waitFor({ timeout: 600_000 });
  const state = await output.getAttribute("data-state");
  console.log(JSON.stringify({ state, text: await output.textContent() }));
} finally {
  await browser.close();
}
