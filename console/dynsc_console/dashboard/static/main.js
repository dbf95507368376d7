// The only <script> of a page. With credentials in the address, a module that is both a <script> and
// an import has two URLs, and would run twice.

import "./live.js";

// In this order, as the charts determine whether the viewers below them are visible.
if (document.querySelector(".charts")) await import("./charts.js");
if (document.querySelector(".viewer")) await import("./videos.js");
